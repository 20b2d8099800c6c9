"""Send jobs to replicas in a fair order, and each to the replica that has its prefix unless that is clearly busier."""

from functools import partial
from typing import Any

from ray.serve.exceptions import BackPressureError
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from deployments.queueing import QueueFull, ReplicaQueue, Ticket
from deployments.replica_reports import note_reports

# A second batch waits in a replica, to join between steps. The rest wait here, where any replica can take them.
USUAL_BATCHES = 2
# Beyond that a replica takes only a job that is below its share, so that the scheduler can give it another's place.
MOST_BATCHES = 4
_ANY_NUMBER = 1024


class AffinityRouter(ConsistentHashRouter):
    """Ray's router alone serves calls in the order of their arrival, and ignores load until a replica is full."""

    def initialize_state(self, batch_size: int = 1, max_waiting: int = 1, **kwargs: Any) -> None:
        super().initialize_state(num_fallback_replicas=_ANY_NUMBER)
        self._batch_size, self._max_waiting = batch_size, max_waiting
        self._queue = ReplicaQueue(max_waiting, places=lambda: batch_size * len(self.curr_replicas))
        self._tickets: dict[str, list[Ticket]] = {}  # by Ray's id. A call that a replica refused may briefly have two.

    def update_replicas(self, replicas: list[Any]) -> None:
        super().update_replicas(replicas)
        note_reports({replica.replica_id.unique_id: replica.replica_metadata for replica in replicas})
        self._queue.wake()

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        if tickets := self._tickets.get(internal_request_id):
            self._queue.finished(tickets.pop(0))
            if not tickets:
                del self._tickets[internal_request_id]

    async def _choose_replica_for_request(self, pending_request: Any, *, is_retry: bool = False) -> Any:
        """Ray has no public hook for the order. While a call waits in here, the autoscaler still counts it."""
        job, call_id = pending_request.args[0], pending_request.metadata.internal_request_id
        ticket = Ticket(job.cache_salt, job.request_id or call_id)
        try:
            replica = await self._queue.wait(ticket, partial(self._find_room, pending_request), is_retry)
        except QueueFull:
            raise BackPressureError(len(self._queue.waiting), self._max_waiting) from None
        self._tickets.setdefault(call_id, []).append(ticket)
        return replica

    async def _find_room(self, pending_request: Any, below_share: bool, attempts: int) -> Any:
        ranks = await self.choose_replicas(list(self.curr_replicas.values()), pending_request)
        if not ranks:
            return None
        home = ranks[0][0]
        cached = self.replica_queue_len_cache.get(home.replica_id)
        if cached is not None and cached < self._batch_size:  # Up to a full batch, more load costs it little.
            return home
        probed = await self._probe_queue_lens([replica for rank in ranks for replica in rank], attempts)
        limit = self._batch_size * (MOST_BATCHES if below_share else USUAL_BATCHES)
        loads = {
            replica.replica_id: load
            for replica, load in probed
            if load is not None and load < min(limit, replica.max_ongoing_requests)
        }
        if not loads:
            return None
        lightest = min(loads, key=loads.__getitem__)
        at_home = loads.get(home.replica_id)
        stays = at_home is not None and not is_clearly_busier(at_home, loads[lightest], self._batch_size)
        return self.curr_replicas.get(home.replica_id if stays else lightest)  # It may have gone meanwhile.


def is_clearly_busier(home: int, lightest: int, batch_size: int) -> bool:
    """At home the request would wait for a place in the batch, and elsewhere half a batch fewer are running."""
    return home >= batch_size and 2 * (home - lightest) >= batch_size
