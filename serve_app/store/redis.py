"""A store in Redis, which every ingress replica reaches for itself. Each operation is one run of store.lua."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError, RedisError, ResponseError

from serve_app.errors import Unavailable
from serve_app.store.entries import Retention, StoredRecord, store_is_down, too_large

logger = logging.getLogger(__name__)

_TIMEOUT_S = 5
_MOST_CONNECTIONS = 2**16  # A request that found the pool full would fail, and not wait.
_LOWEST_VERSION = 5  # for ZPOPMIN, and for a script to write after it has read the time
_FULL = "Redis has reached its maxmemory. Raise that, or lower store_max_mb"
_CLUSTER = "Easel cannot use Redis Cluster. Set store to a single Redis server"


class _RedisIsFull(Unavailable):
    pass


class RedisStore:
    def __init__(self, url: str, retention: Retention) -> None:
        timeouts: dict[str, Any] = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S}
        # One retry, for a pooled connection that went stale when Redis restarted.
        retry = Retry(NoBackoff(), 1)
        # Redis 5 lacks the newer protocol, which is the default of newer clients.
        self._redis = Redis.from_url(url, retry=retry, protocol=2, max_connections=_MOST_CONNECTIONS, **timeouts)
        self._script = self._redis.register_script(files("serve_app.store").joinpath("store.lua").read_text("utf-8"))
        self._retention = retention
        self._is_migrated = False

    async def put(self, owner: str, record: StoredRecord, aliases: Sequence[str] = ()) -> None:
        sizes = {"size": record.own_size(aliases), "whole_size": record.whole_size(aliases)}
        description = json.dumps(sizes | {"aliases": list(aliases), "digests": list(record.blobs)})
        lifetime_ms = max(round(1000 * self._retention.seconds), 1)
        limits = lifetime_ms, self._retention.max_bytes
        put = partial(self._run, "put", owner, record.id, record.value, description, *limits, *record.blobs.values())
        await self._migrate()
        try:
            is_stored = await put()
        except _RedisIsFull:
            await self._run("make_room", self._retention.max_bytes)  # The cap may have been lowered.
            is_stored = await put()
        if not is_stored:
            raise too_large()

    async def get(self, owner: str, id: str) -> StoredRecord | None:
        return _record(await self._run("get", owner, id))

    async def find(self, owner: str, alias: str) -> StoredRecord | None:
        return _record(await self._run("find", owner, alias))

    async def delete(self, owner: str, id: str) -> bool:
        await self._migrate()
        return bool(await self._run("delete", owner, id))

    async def link(self, owner: str, former: Sequence[str]) -> list[str]:
        return sorted(each.decode() for each in await self._run("link", owner, *former))

    async def _migrate(self) -> None:
        """Once, before the first write. Reading needs no migration, and Redis may be down at start-up."""
        while not self._is_migrated:
            if not await self._run("migrate"):
                self._is_migrated = True

    async def _run(self, *arguments: str | bytes | int) -> Any:
        try:
            return await self._script(args=arguments)
        except (RedisError, OSError) as error:
            cause = await self._cause_of(error)
            logger.warning("The store cannot be used: %s.", cause or type(error).__name__)
            failure = store_is_down(cause or error)
            if cause == _FULL:
                raise _RedisIsFull(failure.message) from None
            raise failure from None

    async def _cause_of(self, error: Exception) -> str | None:
        """The server is asked only after a failure, since an ACL may forbid INFO."""
        if not isinstance(error, ResponseError):
            return None
        if isinstance(error, OutOfMemoryError) or "OOM command" in str(error):  # Before version 7 a script wraps it.
            return _FULL
        if "in cluster mode" in str(error):  # The URL names a database, so no connection is made at all.
            return _CLUSTER
        with suppress(RedisError, OSError):
            server = await self._redis.info()
            if server.get("cluster_enabled"):
                return _CLUSTER
            version = str(server.get("redis_version", _LOWEST_VERSION))
            if int(version.partition(".")[0]) < _LOWEST_VERSION:
                return f"Easel needs Redis {_LOWEST_VERSION} or later, and this is {version}"
        return None


def _record(found: list[Any]) -> StoredRecord | None:
    if None in found:
        return None
    id, value, *blobs = found
    digests = [each.decode() for each in blobs[::2]]
    return StoredRecord(id.decode(), value, dict(zip(digests, blobs[1::2], strict=True)))
