"""Widen a matrix to float32 a slice at a time, with nothing but torch's own vectorised ops.

A CPU stores its matrices by columns, so every op here runs along whole columns and never along one short group of a
row. All the slices go through the same buffers, which therefore stay in the cache.
"""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from serve_app.engine.kernels.matrix import Matrix

# An int4 code is moved to the top of a byte, where taking its offset away is only flipping the sign.
_SIGNS, _TO_THE_TOP, _TOP = torch.tensor([0x88, 16, 0xF0], dtype=torch.uint8)
# Small floats are read as float16, with their sign at the top and their other bits where the exponent ends.
_E2M1_BITS = torch.tensor(0x8E00 - 2**16, dtype=torch.int16)
_E2M1_FACTOR = 2.0**14
_E4M3_BITS = torch.tensor(0xBF80 - 2**16, dtype=torch.int16)
_E4M3_FACTOR = 2.0**8
_LOW_TO_THE_TOP, _SIGN_COPIES, _HIGH_INTO_PLACE = torch.tensor([2**12, 3, 2**5], dtype=torch.int16)


def widened_slices(matrix: Matrix, depth: int) -> Iterator[Tensor]:
    """Of [count, out, in], each [count, depth, out] and valid until the next. `row_scales` finishes the job."""
    count, columns, _ = matrix.shape
    weights = torch.empty(count, depth, columns)
    for _ in _widening_of(matrix).fill(matrix, weights):
        yield weights


def row_scales(matrix: Matrix) -> Tensor | None:
    """[count, 1, out]"""
    if matrix.scales is None:
        return None
    return matrix.scales.mT * _widening_of(matrix).factor


class _Widening(NamedTuple):
    fill: Callable[[Matrix, Tensor], Iterator[Tensor]]  # It writes each slice in turn to the same buffer.
    factor: float = 1.0  # by which the slices are too small


def _widening_of(matrix: Matrix) -> _Widening:
    return _WIDENINGS.get(matrix.format, _Widening(_whole))


def _whole(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    """Slow, but it serves a format that has no widening of its own."""
    for values in matrix.unscaled(torch.float32).mT.split(weights.shape[1], dim=1):
        yield weights.copy_(values)


def _plain(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    for values in matrix.values.mT.split(weights.shape[1], dim=1):
        yield weights.copy_(values)


def _fp8(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    bits = torch.empty_like(weights, dtype=torch.int16)
    for values in matrix.values.mT.split(weights.shape[1], dim=1):
        yield weights.copy_(_e4m3(values, bits))


def _int4(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    assert matrix.group_scales is not None
    codes, in_order = _planes(weights, torch.int8)
    low, high = codes.view(torch.uint8).unbind(1)
    for pairs, groups, scales in _in_slices(matrix, matrix.group_scales.mT.float() / 16, weights):
        torch.bitwise_xor(pairs, _SIGNS, out=high)
        torch.mul(high, _TO_THE_TOP, out=low)
        high &= _TOP
        in_order.copy_(codes)
        yield groups.mul_(scales)


def _nvfp4(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    assert matrix.group_scales is not None
    codes, in_order = _planes(weights, torch.float16)
    bits = codes.view(torch.int16)
    low, high = bits.unbind(1)
    stored = matrix.group_scales.mT
    all_scales = _e4m3(stored, torch.empty(stored.shape, dtype=torch.int16)).float()
    for pairs, groups, scales in _in_slices(matrix, all_scales, weights):
        high.copy_(pairs.view(torch.int8))  # Widening copies the high code's sign upwards,
        torch.mul(high, _LOW_TO_THE_TOP, out=low)
        low >>= _SIGN_COPIES  # and this does the same for the low one.
        high *= _HIGH_INTO_PLACE
        bits &= _E2M1_BITS
        in_order.copy_(codes)
        yield groups.mul_(scales)


_WIDENINGS = {
    "plain": _Widening(_plain),
    "fp8": _Widening(_fp8, _E4M3_FACTOR),
    "nvfp4": _Widening(_nvfp4, _E4M3_FACTOR * _E2M1_FACTOR),
    "int4": _Widening(_int4),
}


def _planes(weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A buffer [count, 2, depth / 2, out] for the low codes and the high ones, and the weights in the same shape."""
    in_order = weights.unflatten(1, (-1, 2)).transpose(1, 2)
    return torch.empty(in_order.shape, dtype=dtype), in_order


def _in_slices(matrix: Matrix, scales: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each slice's bytes, its weights [count, groups, group, out], and their scales [count, groups, 1, out]."""
    groups = weights.unflatten(1, (-1, matrix.shape[2] // scales.shape[1]))
    pairs = matrix.values.mT.split(weights.shape[1] // 2, dim=1)
    return zip(pairs, repeat(groups), scales[:, :, None].split(groups.shape[1], dim=1), strict=False)


def _e4m3(values: Tensor, bits: Tensor) -> Tensor:
    """Too small by `_E4M3_FACTOR`. torch's own conversion takes one number at a time."""
    return bits.copy_(values.view(torch.int8)).mul_(2**7).bitwise_and_(_E4M3_BITS).view(torch.float16)
