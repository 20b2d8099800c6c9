"""The queue in front of the model's replicas. It is fair in the same way as a replica's own batch."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import TypeVar

from serve_app.utils.fairness import FairQueue, Member, is_below_share

Replica = TypeVar("Replica")
# The pause between looks for room that another ingress's jobs have left. It doubles each time.
_FIRST_PAUSE_S = 0.025
_LONGEST_PAUSE_S = 0.4
# The most that a key can have waiting, as multiples of its share. The last is left for work that is more urgent.
_SHARES_FOR_USERS = 2
_SHARES_IN_ALL = 3


class QueueFull(Exception):
    pass


class Ticket(Member):
    def __init__(self, owner: str, request_id: Hashable, user: str = "", priority: int = 0) -> None:
        super().__init__(owner, request_id, user, priority)
        self.turn = asyncio.Event()


class ReplicaQueue:
    def __init__(self, max_waiting: int, places: Callable[[], int]) -> None:
        self.waiting: FairQueue[Ticket] = FairQueue()
        self.sent: list[Ticket] = []
        self._max_waiting = max_waiting
        self._places = places  # in all the replicas' batches

    def is_full_for(self, ticket: Ticket) -> bool:
        """Whoever has filled the queue does not shut the others out: each key and user may still have a share of it."""
        if len(self.waiting) < self._max_waiting:
            return False
        own = [each for each in self.waiting if each.owner == ticket.owner]
        for_owner = max(self._max_waiting // len({ticket.owner, *(each.owner for each in self.waiting)}), 1)
        if len(own) < for_owner:
            return False
        rivals = [each.user for each in own if each.priority <= ticket.priority]
        # A client makes up its users and priorities, so each new one must not bring new room for ever.
        if len(rivals) >= _SHARES_FOR_USERS * for_owner or len(own) >= _SHARES_IN_ALL * for_owner:
            return True
        return rivals.count(ticket.user) >= max(for_owner // len({ticket.user, *rivals}), 1)

    async def wait(
        self, ticket: Ticket, find_room: Callable[[bool, int], Awaitable[Replica | None]], is_retry: bool = False
    ) -> Replica:
        """`find_room` is told whether the job is below its share, and how many times it has been tried."""
        if is_retry:
            self.waiting.put_back(ticket)
        elif self.is_full_for(ticket):
            raise QueueFull
        else:
            self.waiting.append(ticket)
        try:
            replica = await self._until_room(ticket, find_room)
            self.waiting.serve(ticket)
            self.sent.append(ticket)
            return replica
        finally:
            self.waiting.discard(ticket)
            self.wake()

    def finished(self, ticket: Ticket) -> None:
        self.sent.remove(ticket)
        self.wake()

    def wake(self) -> None:
        """Something has changed, so whoever is next looks for room again."""
        if self.waiting:
            self._next().turn.set()

    async def _until_room(self, ticket: Ticket, find_room: Callable[[bool, int], Awaitable[Replica | None]]) -> Replica:
        attempts = 0
        pause = _FIRST_PAUSE_S
        while True:
            ticket.turn.clear()
            if self._next() is not ticket:
                self.wake()
                await ticket.turn.wait()
                continue
            replica = await find_room(self._is_below_share(ticket), attempts)
            if replica is not None:
                return replica
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await ticket.turn.wait()
            attempts += 1
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    def _next(self) -> Ticket:
        candidates = self.waiting.next_of_each_owner(self.sent)
        return next(filter(self._is_below_share, candidates), candidates[0])

    def _is_below_share(self, ticket: Ticket) -> bool:
        return is_below_share(ticket, self.sent, self._places())
