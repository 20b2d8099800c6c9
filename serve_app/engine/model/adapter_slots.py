"""Which adapter is where in the matrices' stacked updates. Writing one moves no tensor, so the graphs stay valid."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from serve_app.engine.kernels.lora import LowRank


def adapter_slot(place: int, is_canvas: bool) -> int:
    """Slot 0 is the base model's. Each adapter then has one for the encoder and one for the decoder."""
    return 1 + 2 * place + is_canvas


@dataclass(frozen=True)
class AdaptedMatrix:
    update: LowRank
    columns: Mapping[str, slice]  # of the output, for each module that is fused into it
    depth: int
    first_ranks: Sequence[int]  # of each place
    # Those two are of the whole matrix. These are the parts that `update` has, under tensor parallelism.
    own_inputs: slice
    own_outputs: Sequence[slice]

    def write(self, place: int, own: LowRank) -> None:
        """`own` has one adapter's ranks, and the bounds of its two slots within them."""
        first = self.first_ranks[place]
        ranks = slice(first, first + len(own.a))
        self.update.a[ranks] = own.a[:, self.own_inputs]
        self.update.b[ranks] = torch.cat([own.b[:, outputs] for outputs in self.own_outputs], dim=1)
        self.update.bounds[adapter_slot(place, False) : adapter_slot(place + 1, False)] = own.bounds + first


class AdapterSlots:
    def __init__(self, keys: Sequence[str | None] = (), max_rank: int | None = None) -> None:
        self.keys = list(keys)  # of the adapter in each place
        self.max_rank = max_rank  # None if each place has just the size of its first adapter
        self.matrices: list[AdaptedMatrix] = []

    def slot(self, key: str, is_canvas: bool) -> int:
        return adapter_slot(self.keys.index(key), is_canvas)

    def free_place(self, spared: Collection[str | None]) -> int | None:
        """An empty one, or that of an adapter that is not `spared`."""
        return next((place for place, held in enumerate(self.keys) if held is None or held not in spared), None)

    def install(self, place: int, key: str, updates: Sequence[LowRank]) -> None:
        for matrix, update in zip(self.matrices, updates, strict=True):
            matrix.write(place, update)
        self.keys[place] = key
