"""LoRA in Triton: both small products in one launch, which reads only the adapters that a tile's rows have."""

import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.lora import Lora, LowRank
from serve_app.engine.kernels.triton.common import dynamic_range, launch

# Every tile of columns repeats the first product, so the tiles are wide.
_TILE_ROWS = 32
_TILE_COLUMN_BYTES = 1024
_TILE_RANKS = 32
_TILE_DEPTH_BYTES = 256
_BEYOND_ANY_RANK = tl.constexpr(2**30)


class TritonLora(Lora):
    name = "triton"

    def add(self, outputs: Tensor, rows: Tensor, update: LowRank, slots: Tensor) -> Tensor:
        columns = outputs.shape[1]
        tile_columns = _TILE_COLUMN_BYTES // rows.element_size()
        launch(
            lora_kernel,
            (triton.cdiv(len(rows), _TILE_ROWS), triton.cdiv(columns, tile_columns)),
            *(outputs, rows, update.a, update.b, update.bounds, slots, len(rows)),
            COLUMNS=columns,
            DEPTH=rows.shape[1],
            TILE_ROWS=_TILE_ROWS,
            TILE_COLUMNS=tile_columns,
            TILE_RANKS=_TILE_RANKS,
            TILE_DEPTH=_TILE_DEPTH_BYTES // rows.element_size(),
            num_warps=8,
        )
        return outputs


@triton.jit(do_not_specialize=["row_count"])
def lora_kernel(
    outputs: tl.tensor,
    inputs: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    bounds: tl.tensor,
    slots: tl.tensor,
    row_count: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    row_slots = tl.load(slots + rows, rows < row_count, other=0)
    starts = tl.load(bounds + 2 * row_slots)
    stops = tl.load(bounds + 2 * row_slots + 1)
    adapted = starts < stops
    first_rank = tl.min(tl.where(adapted, starts, _BEYOND_ANY_RANK))
    end_rank = tl.max(tl.where(adapted, stops, 0))
    if first_rank >= end_rank:
        return
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in dynamic_range(first_rank, end_rank, TILE_RANKS):
        ranks = first + tl.arange(0, TILE_RANKS)
        read = tl.minimum(ranks, end_rank - 1)
        reduced = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
        for start in range(0, DEPTH, TILE_DEPTH):
            depth = start + tl.arange(0, TILE_DEPTH)
            left = tl.load(inputs + rows * DEPTH + depth[None, :], adapted & (depth[None, :] < DEPTH), other=0.0)
            right = tl.load(a + read[None, :] * DEPTH + depth[:, None], depth[:, None] < DEPTH, other=0.0)
            reduced = tl.dot(left, right, reduced, input_precision="ieee")
        own = tl.where((ranks[None, :] >= starts) & (ranks[None, :] < stops), reduced, 0.0)
        expanding = tl.load(b + read[:, None] * COLUMNS + columns, columns < COLUMNS, other=0.0)
        total = tl.dot(own.to(expanding.dtype), expanding, total, input_precision="ieee")
    at = outputs + rows * COLUMNS + columns
    mask = adapted & (columns < COLUMNS)
    tl.store(at, tl.load(at, mask, other=0.0) + total, mask)
