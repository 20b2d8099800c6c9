"""Merge the parts of attention's items into whole rows, in the format that the next product takes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.rows import RowFormat, Rows, empty_rows, tensors_of
from serve_app.engine.kernels.triton.common import dynamic_range, launch
from serve_app.engine.kernels.triton.rows import fp8_scale
from serve_app.engine.kernels.triton.splits import LOWEST_PEAK, Geometry, SplitPlan

_TILE_ELEMENTS = 4096


def empty_parts(queries: Tensor, plan: SplitPlan, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Every item's lines, and the base-2 logarithm of each line's softmax denominator.

    A line is a mean of normed values, so float16 has the range for it, and rounds an eighth as much as bfloat16.
    """
    lines = plan.most_items * geometry.tile_queries
    dtype = torch.float32 if queries.dtype == torch.float32 else torch.float16
    return queries.new_empty(lines, queries.shape[2], dtype=dtype), queries.new_empty(lines, dtype=torch.float32)


def merge_parts(
    queries: Tensor, parts: Tensor, log_sums: Tensor, plan: SplitPlan, geometry: Geometry, format: RowFormat
) -> Rows:
    """[rows, heads * head_dim]. A row of padding is zero."""
    rows, heads, head_dim = queries.shape
    merged = empty_rows(queries, (rows, heads * head_dim), format)
    tile_heads = triton.next_power_of_2(heads)
    tile_dim = triton.next_power_of_2(head_dim)
    tile_rows = max(_TILE_ELEMENTS // (tile_heads * tile_dim), 1)
    launch(
        merge_kernel,
        (triton.cdiv(rows, tile_rows),),
        *(parts, log_sums, plan.row_parts, *tensors_of(merged), rows),
        KV_HEADS=geometry.kv_heads,
        GROUP=geometry.group,
        HEAD_DIM=head_dim,
        TILE_ROWS=tile_rows,
        TILE_HEADS=tile_heads,
        TILE_DIM=tile_dim,
        num_warps=8,
    )
    return merged


@triton.jit(do_not_specialize=["row_count"])
def merge_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    row_parts: tl.tensor,
    plain: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    LINES: tl.constexpr = TILE_ROWS * TILE_HEADS
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, LINES) // TILE_HEADS
    heads = tl.arange(0, LINES) % TILE_HEADS
    dims = tl.arange(0, TILE_DIM)[None, :]
    exists = (rows < row_count) & (heads < KV_HEADS * GROUP)
    splits = tl.load(row_parts + 3 * rows, exists, other=0)
    first_lines = tl.load(row_parts + 3 * rows + 1, exists, other=0).to(tl.int64)
    stride = tl.load(row_parts + 3 * rows + 2, exists, other=0)
    first_lines += heads // GROUP * stride + heads % GROUP

    peak = tl.full((LINES,), LOWEST_PEAK, tl.float32)
    total = tl.zeros((LINES,), tl.float32)
    merged = tl.zeros((LINES, TILE_DIM), tl.float32)
    for split in dynamic_range(tl.max(splits), num_stages=4):
        lines = first_lines + split * KV_HEADS * stride
        has_part = split < splits
        log_sum = tl.where(has_part, tl.load(log_sums + lines, has_part, other=0.0), LOWEST_PEAK)
        part = tl.load(parts + lines[:, None] * HEAD_DIM + dims, has_part[:, None] & (dims < HEAD_DIM), other=0.0)
        new_peak = tl.maximum(peak, log_sum)
        weight = tl.exp2(log_sum - new_peak)
        decay = tl.exp2(peak - new_peak)
        total = total * decay + weight
        merged = merged * decay[:, None] + weight[:, None] * part.to(tl.float32)
        peak = new_peak
    merged *= 1 / tl.where(total == 0, 1.0, total)[:, None]

    out = (rows * (KV_HEADS * GROUP) + heads)[:, None] * HEAD_DIM + dims
    mask = exists[:, None] & (dims < HEAD_DIM)
    if plain is not None:
        tl.store(plain + out, merged, mask)
    if values is not None:
        by_head = tl.reshape(tl.max(tl.abs(merged), 1), (TILE_ROWS, TILE_HEADS))
        by_row = tl.broadcast_to(tl.max(by_head, 1)[:, None], (TILE_ROWS, TILE_HEADS))
        scale = fp8_scale(tl.reshape(by_row, (LINES,)))
        tl.store(values + out, (merged * (1 / scale)[:, None]).to(values.dtype.element_ty), mask)
        tl.store(scales + rows, scale, exists & (heads == 0))
