"""A dense weight. It carries its format and its adapters, so a layer never asks about either."""

from dataclasses import dataclass

from torch import Tensor

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.rows import RowFormat, Rows, unrounded


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    lora: LowRank | None = None
    is_duplicate: bool = False  # Another rank has the same weight, and adds its product to the ranks' sum.

    def __call__(self, rows: Rows, slots: Tensor | None, backends: Backends) -> Tensor:
        outputs = backends.linear.multiply(rows, self.matrix)
        if self.is_duplicate:
            return outputs.zero_()
        if self.lora is None or slots is None:
            return outputs
        return backends.lora.add(outputs, unrounded(rows), self.lora, slots)

    def input_format(self, backends: Backends) -> RowFormat:
        format = backends.linear.input_format(self.matrix)
        if format == "fp8" and self.lora is not None:
            return "both"
        return format


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear

    def __call__(self, rows: Rows, slots: Tensor | None, backends: Backends) -> Tensor:
        gate_up = self.gate_up(rows, slots, backends)
        gated = backends.norms.gated_gelu(gate_up, format=self.down.input_format(backends))
        return self.down(gated, slots, backends)
