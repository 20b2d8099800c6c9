"""A store in Redis, which every ingress replica reaches for itself. Each operation is one run of store.lua."""

import json
import logging
from collections.abc import Awaitable, Sequence
from importlib.resources import files
from typing import Any

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from serve_app.store.entries import Record, Retention, store_is_down, too_large

logger = logging.getLogger(__name__)

_TIMEOUT_S = 5


class RedisStore:
    def __init__(self, url: str, retention: Retention) -> None:
        timeouts: dict[str, Any] = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S}
        # One retry, for a pooled connection that went stale when Redis restarted.
        self._redis = Redis.from_url(url, retry=Retry(NoBackoff(), 1), max_connections=2**16, **timeouts)
        self._script = self._redis.register_script(files("serve_app.store").joinpath("store.lua").read_text("utf-8"))
        self._retention = retention

    async def put(self, owner: str, record: Record, aliases: Sequence[str] = ()) -> None:
        sizes = {"size": record.own_size(aliases), "whole_size": record.whole_size(aliases)}
        description = json.dumps(sizes | {"aliases": list(aliases), "digests": list(record.blobs)})
        limits = max(round(1000 * self._retention.seconds), 1), self._retention.max_bytes
        await self._migrate()
        if not await self._run("put", owner, record.id, record.value, description, *limits, *record.blobs.values()):
            raise too_large()

    async def get(self, owner: str, id: str) -> Record | None:
        return _record(await self._run("get", owner, id))

    async def find(self, owner: str, alias: str) -> Record | None:
        return _record(await self._run("find", owner, alias))

    async def delete(self, owner: str, id: str) -> bool:
        await self._migrate()
        return bool(await self._run("delete", owner, id))

    async def link(self, owner: str, former: Sequence[str]) -> list[str]:
        key, commands = f"easel:{owner}:ledger:links", self._redis.pipeline()
        if former:
            commands.sadd(key, *former)
        commands.smembers(key)
        return sorted(each.decode() for each in (await _guarded(commands.execute()))[-1])

    async def _migrate(self) -> None:
        """Before every write, since a server of the older release may still be using the same Redis."""
        while await self._run("migrate"):
            pass

    async def _run(self, *arguments: str | bytes | int) -> Any:
        return await _guarded(self._script(args=arguments))


def _record(found: list[Any]) -> Record | None:
    if None in found:
        return None
    id, value, *blobs = found
    return Record(id.decode(), value, dict(zip(map(bytes.decode, blobs[::2]), blobs[1::2], strict=True)))


async def _guarded(command: Awaitable[Any]) -> Any:
    try:
        return await command
    except (RedisError, OSError) as error:
        logger.warning("Redis cannot be used: %s", type(error).__name__)
        raise store_is_down(error) from None
