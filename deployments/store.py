"""The Store deployment: a SQLite file that every ingress replica shares."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.logs import use_serve_log
from serve_app.errors import RequestError
from serve_app.store.entries import Retention, StoredRecord, store_is_down
from serve_app.store.sqlite import SqliteStore

logger = logging.getLogger(__name__)

ERASE_EVERY_S = 60.0
_TIMEOUT_S = 10


class Store:
    async def __init__(self, path: str | None, retention: Retention) -> None:  # type: ignore[misc]
        use_serve_log()
        self._store = SqliteStore(path, retention)
        self._erasing = asyncio.create_task(keep_erasing(self._store))

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._store, method)(*arguments)
        except RequestError as error:
            return error


async def keep_erasing(store: SqliteStore) -> None:
    while True:
        await asyncio.sleep(ERASE_EVERY_S)
        try:
            await store.erase_expired()
        except (RequestError, OSError) as error:
            logger.warning("Expired responses could not be erased: %s", error)


class RemoteStore:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def put(self, owner: str, record: StoredRecord, aliases: Sequence[str] = ()) -> None:
        await self._call("put", owner, record, aliases)

    async def get(self, owner: str, id: str) -> StoredRecord | None:
        return await self._call("get", owner, id)

    async def find(self, owner: str, alias: str) -> StoredRecord | None:
        return await self._call("find", owner, alias)

    async def delete(self, owner: str, id: str) -> bool:
        return await self._call("delete", owner, id)

    async def link(self, owner: str, former: Sequence[str]) -> list[str]:
        return await self._call("link", owner, former)

    async def _call(self, method: str, *arguments: Any) -> Any:
        response = self._handle.call.remote(method, *arguments)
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
