"""Widen a matrix to float32 a slice at a time, with nothing but torch's own vectorised ops.

A CPU stores its matrices by columns, so every op here runs along whole columns and never along one short group of a
row. All the slices go through the same buffers, which therefore stay in the cache.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from serve_app.engine.kernels.matrix import Matrix

# An int4 code is moved to the top of a byte, where taking its offset away is only flipping the sign.
_SIGNS, _TO_THE_TOP, _TOP = torch.tensor([0x88, 16, 0xF0], dtype=torch.uint8)
# Small floats are read as float16, with their sign at the top and their other bits where the exponent ends.
_E2M1_BITS, _E2M1_FACTOR = torch.tensor(0x8E00 - 2**16, dtype=torch.int16), 2.0**14
_E4M3_BITS, _E4M3_FACTOR = torch.tensor(0xBF80 - 2**16, dtype=torch.int16), 2.0**8
_E2M1_SHIFTS = torch.tensor([[2**12], [2**5]], dtype=torch.int16)
_SIGN_COPIES = torch.tensor(3, dtype=torch.int16)


def widened_slices(matrix: Matrix, depth: int) -> Iterator[Tensor]:
    """Of [count, out, in], each [count, depth, out] and valid until the next. `row_scales` finishes the job."""
    count, columns, _ = matrix.shape
    weights = torch.empty(count, depth, columns)
    widen = {"plain": _plain, "fp8": _fp8, "nvfp4": _nvfp4, "int4": _int4}[matrix.format]
    for _ in widen(matrix, weights):
        yield weights


def row_scales(matrix: Matrix) -> Tensor | None:
    """[count, 1, out]"""
    if matrix.scales is None:
        return None
    return matrix.scales.mT * (_E4M3_FACTOR * _E2M1_FACTOR if matrix.packed else _E4M3_FACTOR)


def _plain(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    for values in matrix.values.mT.split(weights.shape[1], dim=1):
        yield weights.copy_(values)


def _fp8(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    bits = torch.empty_like(weights, dtype=torch.int16)
    for values in matrix.values.mT.split(weights.shape[1], dim=1):
        yield weights.copy_(_e4m3(values, bits))


def _int4(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    assert matrix.group_scales is not None
    count, depth, columns = weights.shape
    codes = torch.empty(count, depth // 2, 2, columns, dtype=torch.uint8)
    low, high = codes.split(1, dim=2)
    signed = codes.view(torch.int8).flatten(1, 2)
    scales = matrix.group_scales.mT.float() / 16
    groups = weights.view(count, -1, matrix.shape[2] // scales.shape[1], columns)
    for pairs, own_scales in _in_slices(matrix, scales, groups):
        torch.bitwise_xor(pairs, _SIGNS, out=high)
        torch.mul(high, _TO_THE_TOP, out=low)
        high &= _TOP
        weights.copy_(signed)
        yield groups.mul_(own_scales)


def _nvfp4(matrix: Matrix, weights: Tensor) -> Iterator[Tensor]:
    assert matrix.group_scales is not None
    count, depth, columns = weights.shape
    wide_pairs = torch.empty(count, depth // 2, 1, columns, dtype=torch.int16)
    bits = torch.empty(count, depth // 2, 2, columns, dtype=torch.int16)
    low_bits, halves = bits[:, :, 0], bits.view(torch.float16).flatten(1, 2)
    stored = matrix.group_scales.mT
    scales = _e4m3(stored, torch.empty(stored.shape, dtype=torch.int16)).float()
    groups = weights.view(count, -1, matrix.shape[2] // scales.shape[1], columns)
    for pairs, own_scales in _in_slices(matrix, scales, groups):
        torch.mul(wide_pairs.copy_(pairs.view(torch.int8)), _E2M1_SHIFTS, out=bits)
        low_bits >>= _SIGN_COPIES  # The high code's sign was copied upwards when its byte was widened.
        bits &= _E2M1_BITS
        weights.copy_(halves)
        yield groups.mul_(own_scales)


def _in_slices(matrix: Matrix, scales: Tensor, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each slice's bytes [count, depth / 2, 1, out] and scales [count, groups, 1, out]."""
    _, group_count, group, _ = groups.shape
    pairs = matrix.values.mT[:, :, None].split(group_count * group // 2, dim=1)
    return zip(pairs, scales[:, :, None].split(group_count, dim=1), strict=True)


def _e4m3(values: Tensor, bits: Tensor) -> Tensor:
    """Too small by `_E4M3_FACTOR`. torch's own conversion takes one number at a time."""
    return bits.copy_(values.view(torch.int8)).mul_(2**7).bitwise_and_(_E4M3_BITS).view(torch.float16)
