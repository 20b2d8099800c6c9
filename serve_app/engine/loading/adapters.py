"""Read LoRA adapters, and stack their updates to each of our fused matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from serve_app.checkpoints.adapter import DECODER, ENCODER, MODES, Adapter, Update
from serve_app.checkpoints.adapter_set import slot_count
from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.loading.shares import Cut
from serve_app.engine.loading.source import Shape, WeightSource
from serve_app.engine.loading.tensor_files import TensorFiles
from serve_app.engine.model.adapter_slots import AdaptedMatrix, AdapterSlots, adapter_slot

_STACK = "model.decoder."
_UNTOUCHED = {
    frozenset[str](): "changes nothing: all of its updates are zero",
    frozenset([DECODER]): "trains only the decoder, so causal decoding and scoring give the base model's results",
    frozenset([ENCODER]): "trains only the encoder, so diffusion denoises its canvases with the base model's weights",
}


@dataclass(frozen=True)
class Factors:
    modes: tuple[int, ...]  # as indices of MODES. Two if the encoder and the decoder share them.
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


class AdapterWeights:
    def __init__(self, adapter: Adapter, shapes: Mapping[str, Shape], max_rank: int | None = None) -> None:
        """Raises if it does not suit the model."""
        self._adapter = adapter
        self._by_module: dict[str, list[Factors]] = {}
        self._trained_modes: set[str] = set()
        updates = adapter.updates()
        file = adapter.weights_file()
        tensors = TensorFiles({name: file for update in updates for name in (update.a, update.b)})
        for update in updates:
            a = tensors[update.a]
            b = tensors[update.b]
            _check(adapter, update, a, b, shapes.get(f"{_STACK}{update.module}.weight"))
            if max_rank is not None and len(a) > max_rank:
                limit = f"max_adapter_rank is {max_rank}"
                raise adapter.repository.error(f"has the rank {len(a)} in {update.module}, and {limit}")
            if a.any() and b.any():
                self._trained_modes.update(update.running_modes)
            factors = Factors(tuple(map(MODES.index, update.modes)), a, b, update.scale(len(a)))
            self._by_module.setdefault(_STACK + update.module, []).append(factors)

    @classmethod
    def for_slots(cls, adapter: Adapter, slots: AdapterSlots) -> "AdapterWeights":
        shapes = {
            f"{module}.weight": (columns.stop - columns.start, matrix.depth)
            for matrix in slots.matrices
            for module, columns in matrix.columns.items()
        }
        return cls(adapter, shapes, slots.max_rank)

    @property
    def warning(self) -> str | None:
        """If a request might choose it and get less than it expects."""
        what = _UNTOUCHED.get(frozenset(self._trained_modes))
        return what and f"The adapter {self._adapter.name} {what}."

    def updates_for(self, slots: AdapterSlots) -> list[LowRank]:
        return [self.update_to(each.columns, each.depth, each.update.a.dtype) for each in slots.matrices]

    def update_to(self, columns: Mapping[str, slice], depth: int, dtype: torch.dtype) -> LowRank:
        """For the matrix that has those modules' weights one above the other. It stays on the host."""
        placed = [(factors, own) for module, own in columns.items() for factors in self._by_module.get(module, ())]
        # A mode's ranks must be neighbours. What both share lies between what each has alone.
        placed.sort(key=lambda each: (each[0].modes[0], each[0].modes[-1]))
        rank_count = sum(len(factors.a) for factors, _ in placed)
        a = torch.empty(rank_count, depth, dtype=dtype)
        b = torch.zeros(rank_count, max(own.stop for own in columns.values()), dtype=dtype)
        bounds = [[0, 0] for _ in MODES]
        start = 0
        for factors, own in placed:
            stop = start + len(factors.a)
            a[start:stop] = factors.a
            b[start:stop, own] = factors.b.T.float() * factors.scale
            for mode in factors.modes:
                if not bounds[mode][1]:  # These are the mode's first ranks.
                    bounds[mode][0] = start
                bounds[mode][1] = stop
            start = stop
        if not b.isfinite().all():  # Other adapters' rows multiply it by zero, and would get NaN.
            raise self._adapter.repository.error(f"overflows {dtype} once it is scaled. Check its lora_alpha")
        return LowRank(a, b, torch.tensor(bounds, dtype=torch.int32))


class Adapters:
    """Those that a model starts with, and the room that it keeps for more."""

    def __init__(
        self, adapters: Sequence[Adapter] = (), shapes: Mapping[str, Shape] = {}, most: int = 0, max_rank: int = 0
    ) -> None:
        """Raises if one does not suit the model. They are small, so this comes before the weights."""
        spare = [None] * (slot_count(most) - len(adapters))
        self.slots = AdapterSlots([*(adapter.name for adapter in adapters), *spare], max_rank if most else None)
        self._weights = [AdapterWeights(adapter, shapes, self.slots.max_rank) for adapter in adapters]

    def warnings(self) -> list[str]:
        return [each.warning for each in self._weights if each.warning]

    def stacked(self, source: WeightSource, modules: Sequence[str], cut: Cut, dtype: torch.dtype) -> LowRank | None:
        """For the matrix that has the modules' weights one above the other."""
        shapes = [source.shape(f"{module}.weight") for module in modules]
        edges = list(accumulate((shape[0] for shape in shapes), initial=0))
        columns = {source.prefix + module: slice(edges[at], edges[at + 1]) for at, module in enumerate(modules)}
        depth = shapes[0][1]
        updates = [each.update_to(columns, depth, dtype) for each in self._weights]
        sizes = [len(update.a) for update in updates]
        if self.slots.max_rank is not None:
            sizes = [len(MODES) * len(modules) * self.slots.max_rank] * len(self.slots.keys)
        if not any(sizes):
            return None
        own_rows = [range(own.start, own.stop)[rows] for own, rows in zip(columns.values(), cut.rows, strict=True)]
        a = torch.zeros(sum(sizes), len(range(depth)[cut.columns]), dtype=dtype, device=source.device)
        b = a.new_zeros(sum(sizes), sum(map(len, own_rows)))
        bounds = a.new_zeros(adapter_slot(len(sizes), False), 2, dtype=torch.int32)
        first_ranks = list(accumulate(sizes, initial=0))
        own_outputs = [slice(rows.start, rows.stop) for rows in own_rows]
        matrix = AdaptedMatrix(LowRank(a, b, bounds), columns, depth, first_ranks, cut.columns, own_outputs)
        for place, update in enumerate(updates):
            matrix.write(place, update)
        self.slots.matrices.append(matrix)
        return matrix.update


def _check(adapter: Adapter, update: Update, a: Tensor, b: Tensor, shape: Shape | None) -> None:
    if shape is None:
        raise adapter.repository.error(f"was trained on another base: this model has no {update.module}")
    if a.dim() != 2 or not len(a) or (a.shape[1], *b.shape) != (shape[1], shape[0], len(a)):
        found = f"its factors for {update.module} are {list(b.shape)} and {list(a.shape)}"
        raise adapter.repository.error(f"was trained on another base: {found}, and the matrix is {list(shape)}")
    if not (a.isfinite().all() and b.isfinite().all()):
        raise adapter.repository.error(f"has NaN or infinity in {update.module}. Train or save it again")
