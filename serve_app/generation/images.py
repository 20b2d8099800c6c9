"""Get the bytes of a conversation's images: inline, or from the hosts that the operator allows."""

import asyncio
import binascii
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import httpx

from serve_app.blocks import DecodedImage
from serve_app.conversation import Image
from serve_app.errors import InvalidRequest
from serve_app.gemma.images import MAX_IMAGE_BYTES, decode
from serve_app.generation.fetching import TooLarge, new_client, read_at_most

MAX_IMAGES = 100
_MAX_REDIRECTS = 3
_FETCH_TIMEOUT_S = 20
_TOO_LARGE = f"An image may have at most {MAX_IMAGE_BYTES // 2**20} MiB."
_URL_SAFE = str.maketrans("-_", "+/", " \r\n\t=")


class ImageLoader:
    def __init__(self, hosts: Sequence[str], processor_settings: dict[str, Any]) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._processor_settings = processor_settings

    async def load(self, images: Sequence[Image]) -> dict[Image, DecodedImage]:
        if len(images) > MAX_IMAGES:
            raise InvalidRequest(f"A request may have at most {MAX_IMAGES} images.")
        return {image: await self._load(image.url) for image in dict.fromkeys(images)}

    async def _load(self, url: str) -> DecodedImage:
        data = await (asyncio.to_thread(_inline, url) if url.startswith("data:") else self._fetch(url))
        return await asyncio.to_thread(decode, data, self._processor_settings)

    async def _fetch(self, url: str) -> bytes:
        try:
            target = self._allowed(httpx.URL(url))
            async with asyncio.timeout(_FETCH_TIMEOUT_S), new_client() as client:
                for _ in range(_MAX_REDIRECTS + 1):
                    async with client.stream("GET", target) as response:
                        if response.next_request is None:
                            return await read_at_most(response, MAX_IMAGE_BYTES)
                        target = self._allowed(response.next_request.url)
            cause = "too many redirects"
        except TooLarge:
            raise InvalidRequest(_TOO_LARGE) from None
        except httpx.HTTPStatusError as error:
            cause = f"status {error.response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
            cause = type(error).__name__
        raise InvalidRequest(f"An image could not be fetched: {cause}.")

    def _allowed(self, url: httpx.URL) -> httpx.URL:
        port = url.port or (443 if url.scheme == "https" else 80)
        if url.scheme not in ("http", "https") or not {url.host, f"{url.host}:{port}"} & self._hosts:
            raise InvalidRequest("Send an image as a base64 data: URL, or from a host in the server's image_hosts.")
        return url


def _inline(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    kind = header.removeprefix("data:").partition(";")[0]
    if kind.startswith(("audio/", "video/")) or kind == "application/pdf":
        raise InvalidRequest(f"{kind[:40]} is not supported: the model reads text and still images.")
    encoded = (unquote(encoded) if "%" in encoded else encoded).translate(_URL_SAFE)
    if len(encoded) * 3 // 4 > MAX_IMAGE_BYTES:
        raise InvalidRequest(_TOO_LARGE)
    try:
        return binascii.a2b_base64(encoded + "=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError:
        raise InvalidRequest("An image's data is not valid base64.") from None
