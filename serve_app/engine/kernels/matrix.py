"""Weights as the kernels take them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ExpertMatrix:
    values: Tensor  # [experts, out, in]
    scales: Tensor | None = None  # [experts, out, 1], when the values are FP8


@dataclass(frozen=True)
class Experts:
    gate_up: ExpertMatrix
    down: ExpertMatrix
