"""A dense weight. It carries its format, so a layer never asks which that is."""

from dataclasses import dataclass

from torch import Tensor

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.matrix import Matrix


@dataclass(frozen=True)
class Linear:
    matrix: Matrix

    def __call__(self, rows: Tensor, backends: Backends) -> Tensor:
        return backends.linear.multiply(rows, self.matrix)


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear

    def __call__(self, rows: Tensor, backends: Backends) -> Tensor:
        return self.down(backends.norms.gated_gelu(self.gate_up(rows, backends)), backends)
