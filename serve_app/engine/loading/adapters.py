"""Read LoRA adapters, and stack their updates to each of our fused matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from serve_app.checkpoints.adapter import DECODER, ENCODER, Adapter, Update
from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.loading.source import Shape, WeightSource
from serve_app.engine.loading.tensor_files import TensorFiles
from serve_app.engine.model.linear import adapter_slot

_STACK = "model.decoder."
_UNTOUCHED = {
    frozenset[str](): "changes nothing: all of its updates are zero",
    frozenset([DECODER]): "trains only the decoder, so causal decoding and scoring give the base model's results",
    frozenset([ENCODER]): "trains only the encoder, so diffusion denoises its canvases with the base model's weights",
}


@dataclass(frozen=True)
class Factors:
    slots: tuple[int, ...]  # two if the encoder and the decoder share them
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


class Adapters:
    def __init__(self, adapters: Sequence[Adapter] = (), shapes: Mapping[str, Shape] = {}) -> None:
        """Raises if one does not suit the model. They are small, so this comes before the weights."""
        self.names = tuple(adapter.name for adapter in adapters)
        self._by_module: dict[str, list[Factors]] = {}
        self._trained_modes: dict[str, set[str]] = {name: set() for name in self.names}
        for index, adapter in enumerate(adapters):
            updates = adapter.updates()
            file = adapter.weights_file()
            tensors = TensorFiles({name: file for update in updates for name in (update.a, update.b)})
            for update in updates:
                a = tensors[update.a]
                b = tensors[update.b]
                _check(adapter, update, a, b, shapes.get(f"{_STACK}{update.module}.weight"))
                if a.any() and b.any():
                    self._trained_modes[adapter.name].update(update.running_modes)
                slots = tuple(adapter_slot(index, mode == DECODER) for mode in update.modes)
                factors = Factors(slots, a, b, update.scale(len(a)))
                self._by_module.setdefault(_STACK + update.module, []).append(factors)

    def warnings(self) -> list[str]:
        """Of those that a request might choose and get less of than it expects."""
        untouched = {name: _UNTOUCHED.get(frozenset(modes)) for name, modes in self._trained_modes.items()}
        return [f"The adapter {name} {what}." for name, what in untouched.items() if what]

    def stacked(self, source: WeightSource, modules: Sequence[str], dtype: torch.dtype) -> LowRank | None:
        """For the matrix that has the modules' weights one above the other."""
        edges = list(accumulate((source.shape(f"{module}.weight")[0] for module in modules), initial=0))
        placed = [
            (factors, slice(start, stop))
            for module, start, stop in zip(modules, edges, edges[1:], strict=False)
            for factors in self._by_module.get(source.prefix + module, ())
        ]
        if not placed:
            return None
        # A slot's ranks must be neighbours. What two slots share lies between what each has alone.
        placed.sort(key=lambda each: (each[0].slots[0], each[0].slots[-1]))
        a = torch.cat([factors.a.to(dtype) for factors, _ in placed])
        b = a.new_zeros(len(a), edges[-1])
        bounds = [[0, 0] for _ in range(adapter_slot(len(self.names), False))]
        start = 0
        for factors, columns in placed:
            stop = start + len(factors.a)
            b[start:stop, columns] = factors.b.T.float() * factors.scale
            for slot in factors.slots:
                if not bounds[slot][1]:  # These are the slot's first ranks.
                    bounds[slot][0] = start
                bounds[slot][1] = stop
            start = stop
        return LowRank(*(each.to(source.device) for each in (a, b, torch.tensor(bounds, dtype=torch.int32))))


def _check(adapter: Adapter, update: Update, a: Tensor, b: Tensor, shape: Shape | None) -> None:
    if shape is None:
        raise adapter.repository.error(f"was trained on another base: this model has no {update.module}")
    if a.dim() != 2 or not len(a) or (a.shape[1], *b.shape) != (shape[1], shape[0], len(a)):
        found = f"its factors for {update.module} are {list(b.shape)} and {list(a.shape)}"
        raise adapter.repository.error(f"was trained on another base: {found}, and the matrix is {list(shape)}")
    if not (a.isfinite().all() and b.isfinite().all()):
        raise adapter.repository.error(f"has NaN or infinity in {update.module}. Train or save it again")
