"""The ingress's own HTTP requests, which must reach the address that was checked and no other."""

import ssl
import zlib
from functools import cache

import httpx

_GZIP = 16 + zlib.MAX_WBITS


class TooLarge(Exception):
    pass


def new_client() -> httpx.AsyncClient:
    """It follows no redirect and uses no proxy. The caller sets a limit on the whole time."""
    headers = {"accept-encoding": "identity"}
    return httpx.AsyncClient(trust_env=False, timeout=None, verify=_certificates(), headers=headers)


async def read_at_most(response: httpx.Response, limit: int) -> bytes:
    """httpx would unpack a whole chunk at once, and one chunk can grow to many times the limit."""
    response.raise_for_status()
    is_packed = response.headers.get("content-encoding", "").lower() == "gzip"
    unpacker = zlib.decompressobj(_GZIP)
    body = bytearray()
    async for chunk in response.aiter_raw():
        try:
            if is_packed:
                chunk = unpacker.decompress(chunk, limit + 1 - len(body))
        except zlib.error as error:
            raise httpx.DecodingError(str(error)) from None
        body += chunk
        if len(body) + len(unpacker.unused_data) > limit:
            raise TooLarge
    return bytes(body)


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()  # the system's, where a closed network keeps its own authority
