"""Send jobs to replicas in a fair order, and each to the replica that has its prefix unless that is clearly busier."""

from functools import partial
from itertools import chain
from typing import Any

from ray.serve.exceptions import BackPressureError

from deployments.queueing import QueueFull, ReplicaQueue, Ticket
from deployments.ray_internals import OrderingRouter
from deployments.replica_reports import note_reports

# A second batch waits in a replica, to join between steps. The rest wait here, where any replica can take them.
USUAL_BATCHES = 2
# Beyond that a replica takes only a job that is below its share, so that the scheduler can give it another's place.
MOST_BATCHES = 4
_ANY_NUMBER = 1024


class AffinityRouter(OrderingRouter):
    """Ray's router alone serves calls in the order of their arrival, and ignores load until a replica is full."""

    def initialize_state(self, batch_size: int = 1, max_waiting: int = 1, **kwargs: Any) -> None:
        super().initialize_state(num_fallback_replicas=_ANY_NUMBER)
        self._batch_size = batch_size
        self._max_waiting = max_waiting
        # By fingerprint, so that during a roll-out no job waits behind one for other replicas.
        self._queues: dict[str, ReplicaQueue] = {}
        # By Ray's id. A call that a replica refused may briefly have two.
        self._tickets: dict[str, list[tuple[ReplicaQueue, Ticket]]] = {}

    def update_replicas(self, replicas: list[Any]) -> None:
        super().update_replicas(replicas)
        note_reports({replica.replica_id.unique_id: replica.replica_metadata for replica in replicas})
        for queue in self._queues.values():
            queue.wake()

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        if tickets := self._tickets.get(internal_request_id):
            queue, ticket = tickets.pop(0)
            queue.finished(ticket)
            if not tickets:
                del self._tickets[internal_request_id]

    async def wait_for_replica(self, call: Any, is_retry: bool) -> Any:
        job = call.args[0]
        call_id = call.metadata.internal_request_id
        ticket = Ticket(job.owner, job.request_id or call_id, job.user, job.priority)
        queue = self._queue_for(job.fingerprint)
        try:
            replica = await queue.wait(ticket, partial(self._find_room, call), is_retry or job.is_admitted)
        except QueueFull:
            raise BackPressureError(len(queue.waiting), self._max_waiting) from None
        self._tickets.setdefault(call_id, []).append((queue, ticket))
        return replica

    def _queue_for(self, fingerprint: str) -> ReplicaQueue:
        queue = ReplicaQueue(self._max_waiting, places=lambda: self._batch_size * len(self._serving(fingerprint)))
        return self._queues.setdefault(fingerprint, queue)

    def _serving(self, fingerprint: str) -> list[Any]:
        replicas = self.curr_replicas.values()
        return [replica for replica in replicas if replica.replica_metadata.get("fingerprint") == fingerprint]

    async def _find_room(self, call: Any, below_share: bool, attempts: int) -> Any:
        serving = self._serving(call.args[0].fingerprint)
        ranks = await self.choose_replicas(serving, call)
        ranked = [replica for replica in chain.from_iterable(ranks) if replica in serving]
        if not ranked:
            return None
        home = ranked[0]
        cached = self.replica_queue_len_cache.get(home.replica_id)
        if cached is not None and cached < self._batch_size:  # Up to a full batch, more load costs it little.
            return home
        probed = await self.probe_loads(ranked, attempts)
        batches = MOST_BATCHES if below_share else USUAL_BATCHES
        loads = {}
        for replica, load in probed:
            limit = min(batches * self._batch_size, replica.max_ongoing_requests)
            if load is not None and load < limit:
                loads[replica.replica_id] = load
        if not loads:
            return None
        lightest = min(loads, key=loads.__getitem__)
        at_home = loads.get(home.replica_id)
        chosen = home.replica_id
        if at_home is None or is_clearly_busier(at_home, loads[lightest], self._batch_size):
            chosen = lightest
        return self.curr_replicas.get(chosen)  # It may have gone meanwhile.


def is_clearly_busier(home: int, lightest: int, batch_size: int) -> bool:
    """At home the request would wait for a place in the batch, and elsewhere half a batch fewer are running."""
    return home >= batch_size and 2 * (home - lightest) >= batch_size
