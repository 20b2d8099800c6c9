"""Get the bytes of a conversation's images: inline, or from the hosts that the operator allows."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

import httpx

from serve_app.conversation import Image
from serve_app.errors import ContextOverflow, InvalidRequest
from serve_app.gemma.prompt.images import MAX_IMAGE_BYTES, decode, pixel_count
from serve_app.generation.fetching import TooLarge, new_client, read_at_most
from serve_app.jobs import DecodedImage
from serve_app.utils import data_urls, thread_pool

_CACHE_BYTES = 2**30  # about 550 images
_HOPELESS_CONTEXTS = 8
_PIXELS_AS_SLOW_AS_A_BYTE = 16  # of text. A small file can have a great many.
_MAX_FAILURES = 256  # An image that fails takes no room in the context, so nothing else bounds the work.
_MAX_REDIRECTS = 3
_FETCH_TIMEOUT_S = 20
_TOO_LARGE = f"An image may have at most {MAX_IMAGE_BYTES // 2**20} MiB."


class ImageLoader:
    def __init__(self, hosts: Sequence[str], processor_settings: dict[str, Any], context_length: int) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._processor_settings = processor_settings
        self._context_length = context_length
        self._decoded: OrderedDict[bytes, DecodedImage] = OrderedDict()  # Every turn brings the earlier ones again.
        self._decoded_bytes = 0

    async def load(self, images: Sequence[Image]) -> dict[Image, DecodedImage]:
        loaded, _ = await self.try_to_load(images, required=set(images))
        return loaded

    async def try_to_load(
        self, images: Sequence[Image], required: Collection[Image]
    ) -> tuple[dict[Image, DecodedImage], dict[Image, str]]:
        """The images that can be shown, and why each of the others cannot.

        Newest first. Those that could not fit beside the newer ones are only counted, at a newer one's size.
        """
        loaded: dict[Image, DecodedImage] = {}
        failures: dict[Image, str] = {}
        silent_hosts: set[str] = set()
        tokens = 0
        for image in reversed(images):
            if image in loaded or image in failures:
                pass
            elif tokens > self._context_length:
                loaded[image] = next(reversed(loaded.values()))
            elif len(failures) >= _MAX_FAILURES:
                failures[image] = "Too many later images have failed."
            else:
                try:
                    loaded[image] = await self._load(image.url, silent_hosts)
                except InvalidRequest as error:
                    if image in required:
                        raise
                    failures[image] = error.message
            if image in loaded:
                tokens += loaded[image].token_count
            if tokens > _HOPELESS_CONTEXTS * self._context_length:
                raise ContextOverflow.of(tokens, self._context_length - 1)
        return loaded, failures

    async def _load(self, url: str, silent_hosts: set[str]) -> DecodedImage:
        if url.startswith("data:"):
            data = await thread_pool.run(_inline, url)
        else:
            data = await self._fetch(url, silent_hosts)
        digest = await thread_pool.run(lambda: hashlib.sha256(data).digest())
        if (image := self._decoded.get(digest)) is None:
            thread_pool.weigh(await thread_pool.run(pixel_count, data) // _PIXELS_AS_SLOW_AS_A_BYTE)
            image = await thread_pool.run(decode, data, self._processor_settings)
        is_new = self._decoded.pop(digest, None) is None
        if is_new:
            self._decoded_bytes += len(image.rgb)
        self._decoded[digest] = image
        while self._decoded_bytes > _CACHE_BYTES:
            self._decoded_bytes -= len(self._decoded.popitem(last=False)[1].rgb)
        return image

    async def _fetch(self, url: str, silent_hosts: set[str]) -> bytes:
        """One request waits for a silent host only once, however many of its images are there."""
        try:
            target = self._allowed(httpx.URL(url))
            host = target.netloc.decode()
            if host in silent_hosts:
                raise TimeoutError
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
        except TimeoutError:
            silent_hosts.add(host)
            cause = "TimeoutError"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            cause = type(error).__name__
        raise InvalidRequest(f"An image could not be fetched: {cause}.")

    def _allowed(self, url: httpx.URL) -> httpx.URL:
        port = url.port or (443 if url.scheme == "https" else 80)
        if url.scheme not in ("http", "https") or not {url.host, f"{url.host}:{port}"} & self._hosts:
            raise InvalidRequest("Send an image as a base64 data: URL, or from a host in the server's image_hosts.")
        return url


def _inline(url: str) -> bytes:
    kind = data_urls.media_type(url)
    if kind.startswith(("audio/", "video/")) or kind == "application/pdf":
        raise InvalidRequest(f"{kind[:40]} is not supported: the model reads text and still images.")
    if len(data := data_urls.content(url, "An image")) > MAX_IMAGE_BYTES:
        raise InvalidRequest(_TOO_LARGE)
    return data
