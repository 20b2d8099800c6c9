"""LoRA: add each row's own low-rank update to a product, so that any mix of adapters shares one pass."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LowRank:
    """Every adapter's update to one matrix, one after the other along the rank. None is padded to another's rank."""

    a: Tensor  # [ranks, in]
    b: Tensor  # [ranks, out], already scaled
    bounds: Tensor  # [slots, 2] in int32: where each slot's ranks start and stop. Slot 0, the base model, has none.


class Lora:
    """Multiplies every row by every adapter, and keeps its own."""

    name = "torch"
    capturable = True

    def add(self, outputs: Tensor, rows: Tensor, update: LowRank, slots: Tensor) -> Tensor:
        """In place. `slots` is [rows]."""
        starts, stops = update.bounds[slots].split(1, dim=1)
        used = _ranks_between(starts, stops) if rows.is_cpu else slice(None)
        ranks = torch.arange(len(update.a), device=rows.device)[used]
        reduced = torch.where((ranks >= starts) & (ranks < stops), rows @ update.a[used].T, 0)
        return outputs.addmm_(reduced, update.b[used])


def _ranks_between(starts: Tensor, stops: Tensor) -> slice:
    """Most of the room may be empty. Only a CPU can look, since a GPU would make the host wait."""
    adapted = starts < stops
    if not adapted.any():
        return slice(0)
    return slice(int(starts[adapted].min()), int(stops[adapted].max()))
