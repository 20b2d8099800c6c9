"""A weight as the kernels take it: bare tensors, whose product is the matrix.

| Format | `values`             | `scales`, for each row | `group_scales`           |
| plain  | floats               |                        |                          |
| fp8    | e4m3                 | float32                |                          |
| nvfp4  | E2M1 codes           | float32                | e4m3, for each 16        |
| int4   | integers, each + 8   |                        | floats, for each group   |

Codes of 4 bits are packed two to a byte, low nibble first, as the published checkpoints store them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import Literal

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
SMALLEST_SCALE = 1e-12
NVFP4_GROUP = 16
INT4_GROUP = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The fourth bit is the sign.
_CODE_VALUES = {"nvfp4": (*_E2M1, *(-value for value in _E2M1)), "int4": tuple(range(-8, 8))}

Format = Literal["plain", "fp8", "nvfp4", "int4"]
BITS: dict[str, int] = {"plain": 16, "fp8": 8, "nvfp4": 4, "int4": 4}


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [out, in], or [experts, out, in]. Packed codes have half as many columns.
    scales: Tensor | None = None  # [..., out, 1]
    group_scales: Tensor | None = None  # [..., out, groups]

    @property
    def format(self) -> Format:
        if self.group_scales is None:
            return "plain" if self.scales is None else "fp8"
        return "int4" if self.scales is None else "nvfp4"

    @property
    def packed(self) -> bool:
        return self.group_scales is not None

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, columns = self.values.shape
        return *outer, 2 * columns if self.packed else columns

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in vars(self).values() if each is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        return Matrix(**{name: change(each) for name, each in vars(self).items() if each is not None})

    def __getitem__(self, index: int | slice) -> "Matrix":
        return self.map(lambda each: each[index])

    def unscaled(self, dtype: torch.dtype) -> Tensor:
        """All but the rows' scales, which cost less to apply to a product's result."""
        if self.group_scales is None:
            return self.values.to(dtype)
        pairs = _pair_table(self.format, dtype, self.values.device).index_select(0, self.values.flatten().int())
        groups = pairs.view(dtype).view(*self.group_scales.shape, -1)
        return groups.mul_(self.group_scales.to(dtype)[..., None]).view(self.shape)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.unscaled(dtype)
        return self.unscaled(torch.float32).mul_(self.scales).to(dtype)


@cache
def _pair_table(format: Format, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The two numbers that each byte stands for, as one integer: torch looks single elements up fastest."""
    codes = _CODE_VALUES[format]
    pairs = torch.tensor([(low, high) for high in codes for low in codes], dtype=dtype, device=device)
    return pairs.view(torch.int64 if dtype == torch.float32 else torch.int32).flatten()


def quantize_fp8(values: Tensor) -> Matrix:
    scales = _scales_of(values, FP8_MAX)
    return Matrix((values / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales)


def quantize_nvfp4(values: Tensor) -> Matrix:
    """Round to nearest. NVIDIA's checkpoints have one outer scale for a whole matrix; one for each row is no worse."""
    scales = _scales_of(values, FP8_MAX * _E2M1[-1])
    groups = _grouped(values / scales, NVFP4_GROUP)
    group_scales = _scales_of(groups, _E2M1[-1]).clamp(max=FP8_MAX).to(FP8)
    wanted = (groups / group_scales.float().clamp(min=SMALLEST_SCALE)).flatten(-2).contiguous()
    levels = torch.tensor(_E2M1).to(wanted)
    codes = torch.bucketize(wanted.abs(), (levels[:-1] + levels[1:]) / 2, out_int32=True).add_(wanted < 0, alpha=8)
    return Matrix(_packed(codes), scales, group_scales.squeeze(-1))


def quantize_int4(values: Tensor, group: int = INT4_GROUP) -> Matrix:
    """For the benchmark. The published int4 was calibrated on data, which rounding to nearest cannot match."""
    groups = _grouped(values, group)
    group_scales = _scales_of(groups, 7).clamp(min=torch.finfo(torch.float16).tiny).half()
    codes = (groups / group_scales.float()).round_().clamp_(-8, 7).add_(8).flatten(-2).int()
    return Matrix(_packed(codes), None, group_scales.squeeze(-1))


QUANTIZERS: dict[str, Callable[[Tensor], Matrix]] = {
    "fp8": quantize_fp8,
    "nvfp4": quantize_nvfp4,
    "int4": quantize_int4,
}


def _grouped(values: Tensor, group: int) -> Tensor:
    """Smaller groups for a width that the usual one does not divide. The published widths need none."""
    return values.unflatten(-1, (-1, gcd(values.shape[-1], group)))


def _packed(codes: Tensor) -> Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _scales_of(values: Tensor, largest: float) -> Tensor:
    return (values.abs().amax(dim=-1, keepdim=True).float() / largest).clamp(min=SMALLEST_SCALE)
