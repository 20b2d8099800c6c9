"""Dense products with quantised weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.common_triton import launch
from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.products_triton import backend_name, product_operands, quantize_rows, tile_product
from serve_app.engine.kernels.target import Target


class TritonProducts(DenseProducts):
    def __init__(self, target: Target, formats: set[str], native_fp8: bool) -> None:
        self.name = backend_name(formats, native_fp8)
        self._target, self._native_fp8 = target, native_fp8

    def multiply_quantized(self, rows: Tensor, matrix: Matrix) -> Tensor:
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

    def multiply_quantized(self, rows: Tensor, matrix: Matrix) -> Tensor:
        assert matrix.scales is not None and not matrix.packed
        values, scales = quantize_rows(rows)
        return torch._scaled_mm(values, matrix.values.T, scales, matrix.scales.view(1, -1), out_dtype=rows.dtype)


@triton.jit(do_not_specialize=["row_count"])
def dense_kernel(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    group_scales: tl.tensor,
    outputs: tl.tensor,
    row_count: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    total = tile_product(
        inputs,
        input_scales,
        weights,
        weight_scales,
        group_scales,
        tl.minimum(rows, row_count - 1),
        tl.minimum(columns, COLUMNS - 1),
        DEPTH,
        GROUP,
        COLUMN_STRIDE,
        DEPTH_STRIDE,
        TILE_DEPTH,
    )
    mask = (rows < row_count)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(outputs + rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :], tl.trans(total), mask)
