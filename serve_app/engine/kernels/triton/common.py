"""What several Triton kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl

from serve_app.engine.kernels.faults import after_launch

_TILE_ELEMENTS = 4096


def _interpreted_range(*bounds: Any, **pipelining: Any) -> range:
    """Triton 3.6's interpreter cannot turn its own scalars into integers under numpy 2.4."""
    return range(*map(_as_integer, bounds))


def _as_integer(bound: Any) -> int:
    if isinstance(bound, tl.tensor):
        return bound.handle.data.item()
    return bound


# For a loop whose bounds are known only at run time.
dynamic_range = _interpreted_range if triton.knobs.runtime.interpret else tl.range


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device, wherever the tensors are.
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # Triton 3.10 turns fused multiply-add off.
    after_launch(kernel.__name__, arguments[0].device)


def row_tiling(rows: int, width: int, *, elements: int = _TILE_ELEMENTS) -> tuple[int, dict[str, int]]:
    """For a kernel that takes whole rows: how many programs it needs, and the shape of a program's tile."""
    tile_width = triton.next_power_of_2(width)
    tile_rows = max(elements // tile_width, 1)
    warps = 8 if tile_rows * tile_width >= _TILE_ELEMENTS else 4
    constants = {"WIDTH": width, "TILE_ROWS": tile_rows, "TILE_WIDTH": tile_width, "num_warps": warps}
    return triton.cdiv(rows, tile_rows), constants


@triton.jit
def row_tile(
    row_count: tl.tensor, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows [TILE_ROWS, 1] and columns [1, TILE_WIDTH], and which of their elements exist."""
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    return rows, columns, (rows < row_count) & (columns < WIDTH)


@triton.jit
def find_tile(lengths: tl.tensor, index: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Groups of these lengths are each cut into tiles. Returns the group of tile `index`, and where in it that starts.

    A graph's grid is fixed, so it has programs to spare. They get a group beyond the last.
    """
    tiles = (lengths + TILE - 1) // TILE
    before = tl.cumsum(tiles, 0) <= index
    return tl.sum(before.to(tl.int32)), (index - tl.sum(tl.where(before, tiles, 0))) * TILE


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    # The tanh approximation, written as a sigmoid because Triton's interpreter has no tanh.
    return x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
