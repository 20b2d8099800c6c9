"""Just enough of an HTTP client for the tools, which must not depend on one."""

import json
import urllib.request
from collections.abc import Iterator
from http.client import HTTPResponse
from typing import Any

_TIMEOUT_S = 900
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A proxy would be timed too.


def post(url: str, body: dict[str, Any], api_key: str | None = None) -> HTTPResponse:
    return post_encoded(url, json.dumps(body).encode(), api_key)


def post_encoded(url: str, body: bytes, api_key: str | None = None) -> HTTPResponse:
    headers = {"content-type": "application/json"} | _authorization(api_key)
    return _DIRECT.open(urllib.request.Request(url, body, headers), timeout=_TIMEOUT_S)


def get(url: str, api_key: str | None = None, timeout: float = 10) -> Any:
    with _DIRECT.open(urllib.request.Request(url, headers=_authorization(api_key)), timeout=timeout) as response:
        return json.load(response)


def events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    with response:
        for line in response:
            if not line.startswith(b"data:"):
                continue
            data = line.removeprefix(b"data:").strip()
            if data != b"[DONE]":
                yield json.loads(data)


def _authorization(api_key: str | None) -> dict[str, str]:
    if not api_key:
        return {}
    return {"authorization": f"Bearer {api_key}"}
