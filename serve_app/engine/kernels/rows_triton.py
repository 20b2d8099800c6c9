"""Write whole rows from a kernel, as they are or rounded to FP8 with a scale for each."""

import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels import matrix
from serve_app.engine.kernels.common_triton import launch, row_tile, row_tiling
from serve_app.engine.kernels.rows import Fp8Rows, Rows, empty_rows

_FP8_MAX = tl.constexpr(matrix.FP8_MAX)
_SMALLEST_SCALE = tl.constexpr(matrix.SMALLEST_SCALE)


def in_fp8(rows: Rows) -> Fp8Rows:
    """It costs a launch only if the kernel that wrote them has not rounded them already."""
    if not isinstance(rows, Tensor):
        return rows
    count, width = rows.shape
    rounded = empty_rows(rows, rows.shape, "fp8")
    assert isinstance(rounded, Fp8Rows)
    programs, tiles = row_tiling(count, width)
    launch(quantize_kernel, (programs,), rows, rounded.values, rounded.scales, count, **tiles)
    return rounded


@triton.jit
def fp8_scale(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(largest / _FP8_MAX, _SMALLEST_SCALE)


@triton.jit
def store_rows(
    tile: tl.tensor,  # [rows, columns] in float32, and zero beyond the width
    plain: tl.tensor,  # These three are `tensors_of` the rows.
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    at = rows * WIDTH + columns
    mask = (rows < row_count) & (columns < WIDTH)
    if plain is not None:
        tl.store(plain + at, tile, mask)
    if values is not None:
        scale = fp8_scale(tl.max(tl.abs(tile), 1))[:, None]
        tl.store(values + at, (tile * (1 / scale)).to(values.dtype.element_ty), mask)
        tl.store(scales + rows, scale, rows < row_count)


@triton.jit(do_not_specialize=["row_count"])
def quantize_kernel(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    tile = tl.load(inputs + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
    store_rows(tile, None, values, scales, rows, columns, row_count, WIDTH)
