"""The two ways to a quantised `Matrix`, for each format: reading a checkpoint's tensors, and rounding plain weights."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from serve_app.checkpoints.formats import E2M1_MAGNITUDES, FORMATS, INT4_OFFSET, NVFP4_GROUP
from serve_app.engine.kernels.matrix import FP8, FP8_MAX, SMALLEST_SCALE, Matrix

INT4_GROUP = 32  # as in the published checkpoint
_INT4_MAX = 7
_CODES_PER_INT32 = 8
_E2M1_MAX = E2M1_MAGNITUDES[-1]
_E2M1_SIGN = 0b1000


class StoredModule(Protocol):
    """One module's tensors in a checkpoint."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str, shapes: Sequence[Sequence[int]], dtype: torch.dtype | None = None) -> Tensor:
        """Raises unless the tensor has one of the shapes, and the dtype. It may give only some of the rows."""


def read_fp8(stored: StoredModule, rows: int, columns: int) -> Matrix:
    scales = stored.read("weight_scale", [(rows, 1), (rows,), (1, 1), (1,), ()])
    values = stored.read("weight", [(rows, columns)], FP8)
    return Matrix("fp8", values, scales.float().reshape(-1, 1).expand(len(values), 1))


def quantize_fp8(values: Tensor) -> Matrix:
    scales = _scales_of(values, FP8_MAX)
    return Matrix("fp8", (values / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales)


def read_nvfp4(stored: StoredModule, rows: int, columns: int) -> Matrix:
    """modelopt's outer scale multiplies, and compressed-tensors' divides."""
    if stored.has("weight_scale_2"):
        scale = stored.read("weight_scale_2", [(), (1,)]).float()
    else:
        scale = stored.read("weight_global_scale", [(), (1,)]).float().reciprocal()
    codes_name = "weight_packed" if stored.has("weight_packed") else "weight"
    codes = stored.read(codes_name, [(rows, columns // 2)], torch.uint8)
    group_scales = stored.read("weight_scale", [(rows, columns // NVFP4_GROUP)], FP8)
    return Matrix("nvfp4", codes, scale.expand(len(codes), 1), group_scales)


def quantize_nvfp4(values: Tensor) -> Matrix:
    """Round to nearest. NVIDIA's checkpoints have one outer scale for a whole matrix; one for each row is no worse."""
    scales = _scales_of(values, FP8_MAX * _E2M1_MAX)
    groups = _grouped(values / scales, NVFP4_GROUP)
    group_scales = _scales_of(groups, _E2M1_MAX).clamp(max=FP8_MAX).to(FP8)
    wanted = (groups / group_scales.float().clamp(min=SMALLEST_SCALE)).flatten(-2).contiguous()
    levels = torch.tensor(E2M1_MAGNITUDES).to(wanted)
    midpoints = (levels[:-1] + levels[1:]) / 2
    codes = torch.bucketize(wanted.abs(), midpoints, out_int32=True)
    codes.add_(wanted < 0, alpha=_E2M1_SIGN)
    return Matrix("nvfp4", _packed(codes), scales, group_scales.squeeze(-1))


def read_int4(stored: StoredModule, rows: int, columns: int) -> Matrix:
    """Eight codes to an int32, low bits first, are the same bytes as two to a uint8."""
    codes = stored.read("weight_packed", [(rows, columns // _CODES_PER_INT32)], torch.int32)
    shapes = [(rows, columns // group) for group in FORMATS["int4"].group_sizes if columns % group == 0]
    return Matrix("int4", codes.view(torch.uint8), group_scales=stored.read("weight_scale", shapes))


def quantize_int4(values: Tensor, group: int = INT4_GROUP) -> Matrix:
    """For the benchmark. The published int4 was calibrated on data, which rounding to nearest cannot match."""
    groups = _grouped(values, group)
    group_scales = _scales_of(groups, _INT4_MAX).clamp(min=torch.finfo(torch.float16).tiny).half()
    integers = (groups / group_scales.float()).round_().clamp_(-INT4_OFFSET, _INT4_MAX)
    codes = integers.add_(INT4_OFFSET).flatten(-2).int()
    return Matrix("int4", _packed(codes), group_scales=group_scales.squeeze(-1))


class Codec(NamedTuple):
    read: Callable[[StoredModule, int, int], Matrix]
    quantize: Callable[[Tensor], Matrix]


CODECS = {
    "fp8": Codec(read_fp8, quantize_fp8),
    "nvfp4": Codec(read_nvfp4, quantize_nvfp4),
    "int4": Codec(read_int4, quantize_int4),
}


def _grouped(values: Tensor, group: int) -> Tensor:
    """Smaller groups for a width that the usual one does not divide. The published widths need none."""
    return values.unflatten(-1, (-1, gcd(values.shape[-1], group)))


def _packed(codes: Tensor) -> Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _scales_of(values: Tensor, largest: float) -> Tensor:
    return (values.abs().amax(dim=-1, keepdim=True).float() / largest).clamp(min=SMALLEST_SCALE)
