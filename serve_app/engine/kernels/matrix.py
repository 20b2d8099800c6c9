"""A weight as the kernels take it: bare tensors, plain or in FP8 (e4m3) with one scale for each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [out, in], or [experts, out, in]
    scales: Tensor | None = None  # [..., out, 1] in float32, when the values are FP8

    @property
    def quantized(self) -> bool:
        return self.scales is not None

    def __getitem__(self, index: int | slice) -> "Matrix":
        return Matrix(self.values[index], None if self.scales is None else self.scales[index])

    def decoded(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype) if self.scales is None else self.values.float().mul_(self.scales).to(dtype)


def quantize_fp8(values: Tensor) -> Matrix:
    scales = (values.abs().amax(dim=-1, keepdim=True).float() / FP8_MAX).clamp(min=SMALLEST_SCALE)
    return Matrix((values / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales)
