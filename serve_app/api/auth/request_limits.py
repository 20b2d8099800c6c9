"""Hold each key's name to its `max_requests`, over all the ingress replicas together."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from serve_app.api.auth.keys import Identity
from serve_app.errors import KeyLimitReached

# It takes this replica's open requests by owner, and gives those of all the others.
Exchange = Callable[[dict[str, int]], Awaitable[Mapping[str, int]]]
REPORT_EVERY_S = 2.0
_SETTLE_S = 0.1  # for another replica to report a request that has just ended


async def _alone(own: dict[str, int]) -> Mapping[str, int]:
    return {}


class RequestLimits:
    def __init__(self, exchange: Exchange = _alone) -> None:
        self._exchange = exchange
        self._open: Counter[str] = Counter()
        self._has_fallen = asyncio.Event()

    @asynccontextmanager
    async def place_for(self, identity: Identity) -> AsyncIterator[None]:
        limit = identity.max_requests
        if limit is None:
            yield
            return
        if not await self._take(identity, limit):
            await asyncio.sleep(_SETTLE_S)
            if not await self._take(identity, limit):
                raise KeyLimitReached.of(limit)
        try:
            yield
        finally:
            self._give_back(identity.owner)

    async def keep_reporting(self) -> None:
        """Runs until it is cancelled. A replica that falls silent is taken to have died with its requests."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_fallen.wait(), REPORT_EVERY_S)
            if self._has_fallen.is_set() or self._open:
                self._has_fallen.clear()
                await self._exchange(dict(self._open))

    async def _take(self, identity: Identity, limit: int) -> bool:
        """It counts itself before it asks, so of two replicas that ask at once, the second hears of the first."""
        owner = identity.owner
        here = self._open[owner] + 1
        if here > limit:
            raise KeyLimitReached.of(limit)
        self._open[owner] = here
        has_place = False
        try:
            elsewhere = await self._exchange(dict(self._open))
            has_place = here + elsewhere.get(owner, 0) <= limit
        finally:
            if not has_place:
                self._give_back(owner)
        return has_place

    def _give_back(self, owner: str) -> None:
        self._open -= Counter([owner])
        self._has_fallen.set()
