"""The Store deployment: a SQLite file that every ingress replica shares."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.logs import use_serve_log
from serve_app.errors import RequestError
from serve_app.store.entries import Retention, store_is_down
from serve_app.store.sqlite import SqliteStore

_TIMEOUT_S = 10


class Store:
    def __init__(self, path: str | None, retention: Retention) -> None:
        use_serve_log()
        self._store = SqliteStore(path, retention)

    async def call(self, method: str, argument: Any) -> Any:
        try:
            return await getattr(self._store, method)(argument)
        except RequestError as error:
            return error


class RemoteStore:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def put(self, entries: Mapping[str, bytes]) -> None:
        await self._call("put", entries)

    async def get(self, key: str) -> bytes | None:
        return await self._call("get", key)

    async def delete(self, key: str) -> bool:
        return await self._call("delete", key)

    async def _call(self, method: str, argument: Any) -> Any:
        response = self._handle.call.remote(method, argument)
        try:
            async with asyncio.timeout(_TIMEOUT_S):  # Ray would wait for a replacement replica without end.
                result = await response
        except (RayError, RayServeException, TimeoutError) as error:
            with suppress(RayServeException, RayError):
                response.cancel()
            raise store_is_down(error) from None
        if isinstance(result, RequestError):
            raise result
        return result
