"""A weight as the kernels take it: its format, and bare tensors whose product is the matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import gcd

import torch
from torch import Tensor

from serve_app.checkpoints.formats import FORMATS

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Matrix:
    format: str  # a name in checkpoints/formats.py, which says what the tensors hold
    values: Tensor  # [out, in], or [experts, out, in]. Packed codes have half as many columns.
    scales: Tensor | None = None  # [..., out, 1]
    group_scales: Tensor | None = None  # [..., out, groups]
    input_scales: Tensor | None = None  # [experts, 1, 1]: as calibrated, if its inputs are to be rounded to FP4

    def __post_init__(self) -> None:
        described = FORMATS[self.format]
        assert described.has_row_scales == (self.scales is not None), self.format
        assert bool(described.group_sizes) == (self.group_scales is not None), self.format

    @property
    def packed(self) -> bool:
        return FORMATS[self.format].is_packed

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, columns = self.values.shape
        if self.packed:
            columns *= 2
        return *outer, columns

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._named_tensors().values())

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        changed = {name: change(tensor) for name, tensor in self._named_tensors().items()}
        return Matrix(self.format, **changed)

    def __getitem__(self, index: int | slice) -> "Matrix":
        return self.map(lambda each: each[index])

    def columns(self, wanted: slice) -> "Matrix":
        """A cut through a group of weights makes all the groups smaller, and changes no number."""
        width = self.shape[-1]
        start, stop, _ = wanted.indices(width)
        per_element = width // self.values.shape[-1]
        cut = replace(self, values=self.values[..., start // per_element : stop // per_element])
        if self.group_scales is None:
            return cut
        group = width // self.group_scales.shape[-1]
        smaller = gcd(group, start, stop)
        repeated = self.group_scales[..., None].expand(*self.group_scales.shape, group // smaller).flatten(-2)
        return replace(cut, group_scales=repeated[..., start // smaller : stop // smaller])

    def unscaled(self, dtype: torch.dtype) -> Tensor:
        """All but the rows' scales, which cost less to apply to a product's result."""
        if self.group_scales is None:
            return self._numbers(dtype)
        groups = self._numbers(dtype).view(*self.group_scales.shape, -1)
        return groups.mul_(self.group_scales.to(dtype)[..., None]).view(self.shape)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.unscaled(dtype)
        return self.unscaled(torch.float32).mul_(self.scales).to(dtype)

    def _numbers(self, dtype: torch.dtype) -> Tensor:
        """What `values` stand for, before any scale."""
        if not self.packed:
            return self.values.to(dtype)
        table = _pair_table(self.format, dtype, self.values.device)
        pairs = table.index_select(0, self.values.flatten().int())
        return pairs.view(dtype).view(self.shape)

    def _named_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@cache
def _pair_table(format: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The two numbers that each byte stands for, as one integer: torch looks single elements up fastest."""
    codes = FORMATS[format].code_values
    pairs = torch.tensor([(low, high) for high in codes for low in codes], dtype=dtype, device=device)
    pair_dtype = torch.int64 if dtype == torch.float32 else torch.int32
    return pairs.view(pair_dtype).flatten()
