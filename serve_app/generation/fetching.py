"""The ingress's own HTTP requests, which must reach the address that was checked and no other."""

import ssl
from functools import cache

import httpx


class TooLarge(Exception):
    pass


def new_client() -> httpx.AsyncClient:
    """It follows no redirect and uses no proxy. The caller sets a limit on the whole time."""
    headers = {"accept-encoding": "identity"}  # A compressed body could outgrow the limit within one chunk.
    return httpx.AsyncClient(trust_env=False, timeout=None, verify=_certificates(), headers=headers)


async def read_at_most(response: httpx.Response, limit: int) -> bytes:
    response.raise_for_status()
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > limit:
            raise TooLarge
    return bytes(body)


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()  # the system's, where a closed network keeps its own authority
