"""Send a conversation's turns to the replica that has its prefix, unless that one is clearly busier."""

from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

_ANY_NUMBER = 1024


class AffinityRouter(ConsistentHashRouter):
    """Ray's router alone ignores load until a replica is full."""

    def initialize_state(self, batch_size: int = 1, **kwargs: Any) -> None:
        super().initialize_state(num_fallback_replicas=_ANY_NUMBER)
        self._batch_size = batch_size

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        ranks = await super().choose_replicas(candidate_replicas, pending_request)
        if len(ranks) < 2:
            return ranks
        home, others = ranks[0][0], [replica for rank in ranks[1:] for replica in rank]
        cached = self.replica_queue_len_cache.get(home.replica_id)
        if cached is None or cached >= self._batch_size:  # Up to a full batch, more load costs it little.
            loads = {replica.replica_id: load for replica, load in await self._probe_queue_lens([home, *others], 0)}
            lightest = min(
                (load for replica in others if (load := loads[replica.replica_id]) is not None), default=None
            )
            if is_clearly_busier(loads[home.replica_id], lightest, self._batch_size):
                return [others, [home]]  # Within a rank, Ray takes the shortest queue.
        return [[home], others]


def is_clearly_busier(home: int | None, lightest: int | None, batch_size: int) -> bool:
    """At home the request would wait for a place in the batch, and elsewhere half a batch fewer are running."""
    return home is not None and lightest is not None and home >= batch_size and 2 * (home - lightest) >= batch_size
