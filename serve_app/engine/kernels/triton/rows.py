"""Write whole rows from a kernel, as they are or rounded to FP8 with a scale for each."""

import triton
import triton.language as tl

from serve_app.engine.kernels import matrix

_FP8_MAX = tl.constexpr(matrix.FP8_MAX)
_SMALLEST_SCALE = tl.constexpr(matrix.SMALLEST_SCALE)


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
