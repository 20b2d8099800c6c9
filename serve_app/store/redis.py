"""A store in Redis, which every ingress replica reaches for itself."""

import logging
from collections.abc import Awaitable, Mapping
from typing import Any

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from serve_app.store.entries import Retention, store_is_down

logger = logging.getLogger(__name__)

_PREFIX = "easel:"
_TIMEOUT_S = 5
# Redis expires values itself. The ledger, a queue by age and a hash of sizes, keeps the cap.
_FORGET = """
local prefix, queue, sizes, total = ARGV[1], KEYS[1], KEYS[2], KEYS[3]
local function forget(key)
  redis.call('DECRBY', total, redis.call('HGET', sizes, key) or 0)
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', queue, key)
  return redis.call('DEL', prefix .. key)
end
"""
_DELETE = _FORGET + "return forget(ARGV[2])"
_PUT = (
    _FORGET
    + """
local lifetime_ms, cap, clock = ARGV[2], tonumber(ARGV[3]), redis.call('TIME')
for at = 4, #ARGV, 2 do
  local key, value = ARGV[at], ARGV[at + 1]
  forget(key)
  redis.call('SET', prefix .. key, value, 'PX', lifetime_ms)
  redis.call('ZADD', queue, clock[1] .. string.format('%06d', clock[2]), key)
  redis.call('HSET', sizes, key, #key + #value)
  redis.call('INCRBY', total, #key + #value)
end
while true do
  local oldest = redis.call('ZRANGE', queue, 0, 0)[1]
  if not oldest or (redis.call('EXISTS', prefix .. oldest) == 1 and tonumber(redis.call('GET', total)) <= cap) then
    return
  end
  forget(oldest)
end
"""
)
_LEDGER = [f"{_PREFIX}ledger:{name}" for name in ("queue", "sizes", "total")]


class RedisStore:
    def __init__(self, url: str, retention: Retention) -> None:
        timeouts: dict[str, Any] = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S}
        # One retry, for a pooled connection that went stale when Redis restarted.
        self._redis = Redis.from_url(url, retry=Retry(NoBackoff(), 1), max_connections=2**16, **timeouts)
        self._put, self._delete = self._redis.register_script(_PUT), self._redis.register_script(_DELETE)
        self._retention = retention

    async def put(self, entries: Mapping[str, bytes]) -> None:
        self._retention.check_fits(entries)
        limits = max(round(1000 * self._retention.seconds), 1), self._retention.max_bytes
        await _guarded(self._put(_LEDGER, [_PREFIX, *limits, *(each for entry in entries.items() for each in entry)]))

    async def get(self, key: str) -> bytes | None:
        return await _guarded(self._redis.get(_PREFIX + key))

    async def delete(self, key: str) -> bool:
        return bool(await _guarded(self._delete(_LEDGER, [_PREFIX, key])))


async def _guarded(command: Awaitable[Any]) -> Any:
    try:
        return await command
    except (RedisError, OSError) as error:
        logger.warning("Redis cannot be used: %s", type(error).__name__)
        raise store_is_down(error) from None
