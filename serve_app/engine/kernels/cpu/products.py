"""Products on a CPU with weights that are narrower than the rows. Each slice is used while it is in the cache."""

from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from serve_app.engine.kernels.cpu.widening import row_scales, widened_slices
from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.rows import Rows, unrounded

SLICE_ELEMENTS = 2**20  # With fewer, calling an op costs as much as it does.
_SLICE_LEEWAY = 2**0.5  # A slice may be this many times shallower than is wanted.
_FEW_ROWS = 128  # With more, widening is a small part of a product.
_NIBBLES = torch.tensor([[0x0F], [0xF0]], dtype=torch.uint8)
# An 8-bit embedding ends in its scale and its bias. A high nibble is left 16 times too large.
_SCALES_AND_BIASES = torch.tensor([[1, -8], [1 / 16, -8]], dtype=torch.float32).view(torch.uint8)


class SlicedProducts(DenseProducts):
    name = "torch (widened in slices)"

    def multiply(self, rows: Rows, matrix: Matrix) -> Tensor:
        if matrix.values.dtype == rows.dtype:
            return super().multiply(rows, matrix)
        return product(unrounded(rows)[None], matrix.map(lambda each: each[None]))[0]


def product(inputs: Tensor, matrix: Matrix) -> Tensor:
    """[count, rows, in] by [count, out, in] to [count, rows, out]"""
    if matrix.format == "int4" and inputs.shape[1] == 1:
        return _int4_by_one_row(inputs.float(), matrix).to(inputs.dtype)
    lanes = _lanes(inputs, matrix)
    if lanes == 1:
        outputs = _slice_by_slice(inputs, matrix)
    else:
        outputs = _slice_by_slice(_in_lanes(inputs, lanes), _matrix_in_lanes(matrix, lanes)).sum(dim=0, keepdim=True)
    scales = row_scales(matrix)
    if scales is not None:
        outputs.mul_(scales)
    return outputs.to(inputs.dtype)


def _slice_by_slice(inputs: Tensor, matrix: Matrix) -> Tensor:
    count, rows, whole_depth = inputs.shape
    if rows > _FEW_ROWS and inputs.dtype != torch.float32:  # This CPU multiplies bf16 faster than float32.
        return inputs @ next(widened_slices(matrix, whole_depth)).to(inputs.dtype)
    depth = _slice_depth(matrix, rows, SLICE_ELEMENTS)
    outputs = torch.zeros(count, rows, matrix.shape[1])
    for own_inputs, weights in zip(inputs.float().split(depth, dim=2), widened_slices(matrix, depth), strict=True):
        outputs.baddbmm_(own_inputs, weights)
    return outputs


def _int4_by_one_row(row: Tensor, matrix: Matrix) -> Tensor:
    """torch's bags of 8-bit embeddings weigh and sum bytes in registers, so no weight is ever written as a float.

    Each depth's codes are one embedding, and each group is one bag.
    """
    assert matrix.group_scales is not None
    count, columns, _ = matrix.shape
    depth = _slice_depth(matrix, 1, SLICE_ELEMENTS * row.itemsize)
    table = torch.empty(count, depth // 2, 2, columns + _SCALES_AND_BIASES.shape[1], dtype=torch.uint8)
    table[..., columns:] = _SCALES_AND_BIASES
    indices = torch.arange(count * depth, dtype=torch.int32)
    offsets = torch.arange(0, count * depth, _group_size(matrix), dtype=torch.int32)
    sums = []
    for pairs, weights in zip(matrix.values.mT.split(depth // 2, dim=1), row.split(depth, dim=2), strict=True):
        torch.bitwise_and(pairs[:, :, None], _NIBBLES, out=table[..., :columns])
        bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            table.flatten(0, 2), indices, offsets, per_sample_weights=weights.flatten().contiguous()
        )
        sums.append(bags.view(count, -1, columns))
    by_group = sums[0] if len(sums) == 1 else torch.cat(sums, dim=1)
    return by_group.mul_(matrix.group_scales.mT.float()).sum(dim=1, keepdim=True)


def _lanes(inputs: Tensor, matrix: Matrix) -> int:
    """A lone matrix is cut into a batch, so that each core multiplies the very weights that it has widened."""
    count, rows, depth = inputs.shape
    if count > 1 or rows > _FEW_ROWS or depth * matrix.shape[1] < SLICE_ELEMENTS // 2:
        return 1
    return gcd(depth // _group_size(matrix), torch.get_num_threads())


def _in_lanes(tensor: Tensor, lanes: int) -> Tensor:
    return tensor[0].unflatten(1, (lanes, -1)).transpose(0, 1)


def _matrix_in_lanes(matrix: Matrix, lanes: int) -> Matrix:
    """The rows' scales stay whole, since they are applied to the lanes' sum."""
    group_scales = matrix.group_scales
    if group_scales is not None:
        group_scales = _in_lanes(group_scales, lanes)
    return replace(matrix, values=_in_lanes(matrix.values, lanes), group_scales=group_scales)


def _slice_depth(matrix: Matrix, rows: int, elements: int) -> int:
    """Whole groups that divide the depth. Each slice reads the outputs again, so many rows get deep ones."""
    count, columns, depth = matrix.shape
    group = _group_size(matrix)
    wanted = max(elements / (count * columns), 2 * rows)
    groups = depth // group
    most_slices = min(int(depth / wanted * _SLICE_LEEWAY), groups)
    for slices in range(most_slices, 0, -1):
        if groups % slices == 0:
            return depth // slices
    return depth


def _group_size(matrix: Matrix) -> int:
    if matrix.group_scales is None:
        return 1
    return matrix.shape[2] // matrix.group_scales.shape[2]
