"""A dense weight. It carries its format and its adapters, so a layer never asks about either."""

from dataclasses import dataclass

from torch import Tensor

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.kernels.matrix import Matrix


def adapter_slot(adapter: int, is_canvas: bool) -> int:
    """Slot 0 is the base model's. Each adapter then has one for the encoder and one for the decoder."""
    return 1 + 2 * adapter + is_canvas


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    lora: LowRank | None = None

    def __call__(self, rows: Tensor, slots: Tensor | None, backends: Backends) -> Tensor:
        outputs = backends.linear.multiply(rows, self.matrix)
        return outputs if self.lora is None or slots is None else backends.lora.add(outputs, rows, self.lora, slots)


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear

    def __call__(self, rows: Tensor, slots: Tensor | None, backends: Backends) -> Tensor:
        return self.down(backends.norms.gated_gelu(self.gate_up(rows, slots, backends)), slots, backends)
