"""The processes that share one model under tensor parallelism, as the model sees them.

Rank 0, the leader, schedules and decodes. Whenever it is about to run the model it sends the others an order to do the
same, and they meet in the collectives below. `parallel/` has the real ones. This class is a leader with nobody to lead.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor


class Ranks:
    rank = 0
    count = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's. It may overwrite its own."""
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The leader's. It may overwrite its own."""
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[ranks, ...]"""
        return tensor[None]

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """[ranks, ...]: it sends a part to each rank, and gets one from each."""
        return tensor

    def ordering(self, method: str, *arguments: Any) -> AbstractContextManager[None]:
        """Have every `Follower` call that method while the leader runs the block. One order runs at a time."""
        return nullcontext()

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """What that method returns on each follower. It must run no collective."""
        return []

    def connect(self) -> None:
        """Before the first order."""

    def watch(self, timeout_s: float, on_failure: Callable[[str], None]) -> None:
        """Once the engine has started. From then on a rank that is silent for so long has failed."""

    def close(self) -> None:
        """Ends the followers' processes."""

    def wait_until_closed(self) -> None:
        """After `close`. NCCL gives its memory back only once every graph that holds a collective has been freed."""
