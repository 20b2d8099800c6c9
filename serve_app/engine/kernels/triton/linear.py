"""Dense products with quantised weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.linear import DenseProducts
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.rows import RowFormat, Rows, in_fp8
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable, product_entry
from serve_app.engine.kernels.triton.common import launch
from serve_app.engine.kernels.triton.products import backend_name, product_operands, row_format, tile_product


class TritonProducts(DenseProducts):
    def __init__(self, target: Target, formats: set[str], native_fp8: bool, table: TileTable | None = None) -> None:
        self.name = backend_name(formats, native_fp8)
        self.native_fp8 = native_fp8
        self._table = table or TileTable(target)

    def input_format(self, matrix: Matrix) -> RowFormat:
        return row_format(matrix, self.native_fp8)

    def multiply_quantized(self, rows: Rows, matrix: Matrix) -> Tensor:
        count = rows.shape[0]
        columns = len(matrix.values)
        outputs = matrix.values.new_empty(count, columns, dtype=rows.dtype)
        tiles = self._table.chosen(product_entry("dense", matrix.format, self.native_fp8, count), rows.dtype)
        operands, constants = product_operands(rows, matrix, self.native_fp8, tiles)
        grid = triton.cdiv(count, tiles.rows), triton.cdiv(columns, tiles.columns)
        launch(dense_kernel, grid, *operands, outputs, count, COLUMNS=columns, **constants)
        return outputs


class ScaledMmProducts(TritonProducts):
    """torch's FP8 product comes tuned for each card, so it is used unless tuning has found faster tiles."""

    def __init__(self, target: Target, formats: set[str], table: TileTable | None = None) -> None:
        super().__init__(target, formats, True, table)
        self.name = "torch (_scaled_mm on FP8 tensor cores)"

    def multiply_quantized(self, rows: Rows, matrix: Matrix) -> Tensor:
        if product_entry("dense", "fp8", True, rows.shape[0]) in self._table.tuned:
            return super().multiply_quantized(rows, matrix)
        assert matrix.scales is not None
        rounded = in_fp8(rows)
        weight_scales = matrix.scales.view(1, -1)
        return torch._scaled_mm(rounded.values, matrix.values.T, rounded.scales, weight_scales, out_dtype=rows.dtype)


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
    INPUT_GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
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
        INPUT_GROUPS,
        GROUP,
        COLUMN_STRIDE,
        DEPTH_STRIDE,
        TILE_DEPTH,
        STAGES,
    )
    mask = (rows < row_count)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(outputs + rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :], tl.trans(total), mask)
