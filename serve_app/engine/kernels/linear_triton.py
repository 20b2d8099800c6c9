"""Dense FP8 products, and the tile of a product that the experts share with them.

From sm_89 on, the rows are quantised too and FP8 tensor cores multiply. Older cards decode the weights in registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.common_triton import launch, row_tile, row_tiling
from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.matrix import FP8, FP8_MAX, SMALLEST_SCALE, Matrix
from serve_app.engine.kernels.target import Target

_TILE_DEPTH_BYTES = 128
_MAX_STAGES = 4


class TritonProducts(DenseProducts):
    def __init__(self, target: Target, native_fp8: bool) -> None:
        self.name = f"triton ({fp8_method(native_fp8)})"
        self._target, self._native_fp8 = target, native_fp8

    def multiply_fp8(self, rows: Tensor, matrix: Matrix) -> Tensor:
        columns = len(matrix.values)
        outputs = rows.new_empty(len(rows), columns)
        tile_rows, tile_columns = (16, 64) if len(rows) <= 16 else (64, 64) if len(rows) <= 256 else (128, 128)
        operands, constants = product_operands(rows, matrix, self._target, self._native_fp8, tile_rows, tile_columns)
        grid = triton.cdiv(len(rows), tile_rows), triton.cdiv(columns, tile_columns)
        launch(dense_kernel, grid, *operands, outputs, len(rows), COLUMNS=columns, **constants)
        return outputs


class ScaledMmProducts(DenseProducts):
    """torch's FP8 product comes tuned for each card, so only quantising its rows is ours."""

    name = "torch (_scaled_mm on FP8 tensor cores)"

    def multiply_fp8(self, rows: Tensor, matrix: Matrix) -> Tensor:
        assert matrix.scales is not None
        values, scales = quantize_rows(rows)
        return torch._scaled_mm(values, matrix.values.T, scales, matrix.scales.view(1, -1), out_dtype=rows.dtype)


def fp8_method(native_fp8: bool) -> str:
    return "FP8 tensor cores" if native_fp8 else "FP8 decoded in the kernel"


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty_like(rows, dtype=FP8), rows.new_empty(len(rows), 1, dtype=torch.float32)
    programs, tiles = row_tiling(*rows.shape)
    limits = {"LARGEST": FP8_MAX, "SMALLEST_SCALE": SMALLEST_SCALE}
    launch(quantize_kernel, (programs,), rows, values, scales, len(rows), **limits, **tiles)
    return values, scales


def product_operands(
    rows: Tensor, matrix: Matrix, target: Target, native_fp8: bool, tile_rows: int, tile_columns: int
) -> tuple[tuple[Any, ...], dict[str, int]]:
    """The first four arguments of a kernel that calls `tile_product`, and the constants that go with them."""
    native = native_fp8 and matrix.quantized
    inputs, input_scales = quantize_rows(rows) if native else (rows, None)
    weights = matrix.values.view(torch.uint8) if matrix.quantized and not native else matrix.values
    depth, tile_depth = rows.shape[1], _TILE_DEPTH_BYTES // inputs.element_size()
    if depth % tile_depth and not depth % (tile_depth // 2):  # A depth that the tiles divide needs no mask.
        tile_depth //= 2
    stage_bytes = tile_depth * (tile_rows * inputs.element_size() + tile_columns * weights.element_size())
    return (inputs, input_scales, weights, matrix.scales), {
        "DEPTH": depth,
        "COLUMN_STRIDE": weights.stride(-2),
        "DEPTH_STRIDE": weights.stride(-1),
        "TILE_ROWS": tile_rows,
        "TILE_COLUMNS": tile_columns,
        "TILE_DEPTH": tile_depth,
        "num_warps": 8 if tile_rows * tile_columns >= 128 * 128 else 4,
        "num_stages": min(target.shared_memory // stage_bytes, _MAX_STAGES),
    }


@triton.jit
def tile_product(
    inputs: tl.tensor,  # [rows, DEPTH]
    input_scales: tl.tensor,  # one for each row if the inputs are FP8, else None
    weights: tl.tensor,  # [columns, DEPTH]; as uint8 if they are FP8 that must be decoded
    weight_scales: tl.tensor,  # one for each column if the weights are FP8, else None
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """[columns, rows] in float32. The indices must all exist.

    The weights are the left operand because Hopper's FP8 instruction needs 64 rows there, and an expert has about 24.
    """
    depth = tl.arange(0, TILE_DEPTH)
    left = weights + columns[:, None] * COLUMN_STRIDE + depth[None, :] * DEPTH_STRIDE
    right = inputs + rows.to(tl.int64)[None, :] * DEPTH + depth[:, None]
    total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        if DEPTH % TILE_DEPTH == 0:
            weight, row = tl.load(left), tl.load(right)
        else:
            weight = tl.load(left, depth[None, :] < DEPTH - start, other=0.0)
            row = tl.load(right, depth[:, None] < DEPTH - start, other=0.0)
        if input_scales is not None:  # FP8 tensor cores sum in less than float32, so each tile is added apart.
            total = tl.dot(weight, row, total, max_num_imprecise_acc=TILE_DEPTH)
        elif weight_scales is not None:
            total = tl.dot(_decode_fp8(weight).to(row.dtype), row, total, input_precision="ieee")
        else:
            total = tl.dot(weight.to(row.dtype), row, total, input_precision="ieee")
        left += TILE_DEPTH * DEPTH_STRIDE
        right += TILE_DEPTH
    if input_scales is not None:
        total *= tl.load(weight_scales + columns)[:, None] * tl.load(input_scales + rows)[None, :]
    elif weight_scales is not None:
        total *= 256 * tl.load(weight_scales + columns)[:, None]
    return total


@triton.jit
def _decode_fp8(bits: tl.tensor) -> tl.tensor:
    """e4m3's bits, moved into a float16, give its value over 256."""
    wide = bits.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit(do_not_specialize=["row_count"])
def dense_kernel(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    outputs: tl.tensor,
    row_count: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    read_rows, read_columns = tl.minimum(rows, row_count - 1), tl.minimum(columns, COLUMNS - 1)
    total = tile_product(
        inputs,
        input_scales,
        weights,
        weight_scales,
        read_rows,
        read_columns,
        DEPTH,
        COLUMN_STRIDE,
        DEPTH_STRIDE,
        TILE_DEPTH,
    )
    mask = (rows < row_count)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(outputs + rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :], tl.trans(total), mask)


@triton.jit(do_not_specialize=["row_count"])
def quantize_kernel(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    LARGEST: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    x = tl.load(inputs + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1) / LARGEST, SMALLEST_SCALE)[:, None]
    tl.store(values + rows * WIDTH + columns, (x * (1 / scale)).to(values.dtype.element_ty), mask)
    tl.store(scales + rows, scale, rows < row_count)
