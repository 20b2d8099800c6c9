"""One rank without the others, for counting and timing its own work. Its results are only its share of each sum."""

from collections.abc import Callable

from torch import Tensor

from serve_app.engine.ranks import Ranks


class LoneRank(Ranks):
    def __init__(self, rank: int, count: int) -> None:
        self.rank = rank
        self.count = count
        self.on_collective: Callable[[str, Tensor], None] = lambda kind, tensor: None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self.on_collective("all_reduce", tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        self.on_collective("broadcast", tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        self.on_collective("all_gather", tensor)
        return _received(tensor.expand(self.count, *tensor.shape))

    def all_to_all(self, tensor: Tensor) -> Tensor:
        self.on_collective("all_to_all", tensor)
        return _received(tensor)


def lone_rank(rank: int, count: int) -> Ranks:
    return LoneRank(rank, count) if count > 1 else Ranks()


def _received(own: Tensor) -> Tensor:
    """It takes new memory, as the real one does. Without storage there is nothing to copy, and no launch to count."""
    received = own.new_empty(own.shape)
    return received if own.is_meta else received.copy_(own)
