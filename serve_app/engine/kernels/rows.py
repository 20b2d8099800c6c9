"""A product's input. FP8 tensor cores need it in FP8 too, and the kernel that writes it can round it at no cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from serve_app.engine.kernels.matrix import FP8, FP8_MAX, SMALLEST_SCALE

INPUT_GROUP = 64  # FP8 inputs that share a scale, where a row has several
# What a product would like. A backend that cannot round gives plain rows, and the product then rounds them itself.
RowFormat = Literal["plain", "fp8", "both"]


@dataclass(frozen=True)
class Fp8Rows:
    values: Tensor  # [rows, width] in e4m3
    scales: Tensor  # [rows, groups] in float32: one group, unless an expert's first product wrote the rows
    dtype: torch.dtype  # that they were rounded from, and that the product's output has
    plain: Tensor | None = None  # for an adapter, which takes them unrounded

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def to(self, device: torch.device) -> "Fp8Rows":
        plain = None if self.plain is None else self.plain.to(device)
        return Fp8Rows(self.values.to(device), self.scales.to(device), self.dtype, plain)


Rows = Tensor | Fp8Rows


def empty_rows(like: Tensor, shape: Sequence[int], format: RowFormat) -> Rows:
    if format == "plain":
        return like.new_empty(shape)
    values = like.new_empty(shape, dtype=FP8)
    scales = like.new_empty(shape[0], 1, dtype=torch.float32)
    plain = like.new_empty(shape) if format == "both" else None
    return Fp8Rows(values, scales, like.dtype, plain)


def in_fp8(rows: Rows) -> Fp8Rows:
    """It costs launches only if the backend that wrote them could not round them."""
    if not isinstance(rows, Tensor):
        return rows
    scales = (rows.abs().amax(dim=1, keepdim=True).float() / FP8_MAX).clamp(min=SMALLEST_SCALE)
    return Fp8Rows((rows * scales.reciprocal()).to(FP8), scales, rows.dtype)


def tensors_of(rows: Rows) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The plain rows, the FP8 values and their scales, as a kernel that calls `store_rows` takes them."""
    if isinstance(rows, Tensor):
        return rows, None, None
    return rows.plain, rows.values, rows.scales


def unrounded(rows: Rows) -> Tensor:
    plain, _, _ = tensors_of(rows)
    assert plain is not None, "only FP8 rows were asked for"
    return plain


def widened(rows: Rows) -> Tensor:
    """The numbers that a product would take them for."""
    if isinstance(rows, Tensor):
        return rows
    return rows.values.float() * rows.scales
