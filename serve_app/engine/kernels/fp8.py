"""FP8 (e4m3) with one scale for each row."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """[..., rows, columns] to FP8 values and float32 scales [..., rows, 1]."""
    scales = (matrix.abs().amax(dim=-1, keepdim=True).float() / _LARGEST).clamp(min=1e-12)
    return (matrix / scales).clamp(-_LARGEST, _LARGEST).to(FP8), scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return values.float().mul_(scales).to(dtype)


def has_native_products(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
