"""Paged attention in Triton: one launch for all of a pass's spans, and one more to merge if the keys are split.

The grid depends on the number of rows and never on the context, so a recorded graph serves any length.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels import rotary_triton
from serve_app.engine.kernels.attention import Attention, AttentionMetadata, LayerCache
from serve_app.engine.kernels.common_triton import dynamic_range, find_tile, launch, row_tile, row_tiling
from serve_app.engine.kernels.target import Target

_MAX_SPLITS = 16
_KEYS_PER_SPLIT = 256  # With fewer, writing and merging a part costs more than it saves.


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int


# By how many heads fit in shared memory, which holds a tile of queries and two each of keys and values. These are the
# largest tiles that the compiler keeps in registers, or nearly. They have not been timed.
_TILES = {
    2048: Tiles(64, 128, 4, 2),
    384: Tiles(128, 32, 8, 3),
    192: Tiles(64, 32, 8, 2),
    160: Tiles(32, 32, 8, 3),
    96: Tiles(32, 16, 8, 3),
    0: Tiles(16, 16, 4, 1),
}


def choose_tiles(target: Target, head_bytes: int) -> Tiles:
    return next(tiles for heads, tiles in _TILES.items() if heads * head_bytes <= target.shared_memory)


class TritonAttention(Attention):
    name = "triton"
    capturable = True

    def __init__(self, target: Target) -> None:
        self._target = target

    def rotate_and_cache(
        self,
        qkv: Tensor,
        norms: Tensor,
        rotation: Tensor,
        cache: LayerCache,
        metadata: AttentionMetadata,
        heads: int,
        eps: float,
    ) -> Tensor:
        return rotary_triton.rotate_and_cache(qkv, norms, rotation, cache, metadata.slots, heads, eps)

    def attend(self, queries: Tensor, cache: LayerCache, metadata: AttentionMetadata) -> Tensor:
        rows, heads, head_dim = queries.shape
        _, page_size, kv_heads, _ = cache.keys.shape
        tile_dim, spans = max(triton.next_power_of_2(head_dim), 16), len(metadata.span_starts)
        tiles = choose_tiles(self._target, tile_dim * queries.element_size())
        query_tiles = triton.cdiv(rows * heads // kv_heads, tiles.queries)
        # One canvas has too few queries to occupy a card, so its keys are split between programs.
        splits = max(min(self._target.multiprocessors // (query_tiles * kv_heads), _MAX_SPLITS), 1)
        parts = queries.new_empty(splits, rows, heads, head_dim)
        log_sums = queries.new_empty(splits, rows, heads, dtype=torch.float32)
        launch(
            attention_kernel,
            (query_tiles + spans, kv_heads, splits),  # Each span may end in a tile that is not full.
            *(queries, cache.keys, cache.values, parts, log_sums, metadata.key_starts, metadata.key_stops),
            *(metadata.span_starts, metadata.span_lengths, metadata.table_offsets, metadata.page_ids, rows, spans),
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            HEAD_DIM=head_dim,
            PAGE_SIZE=page_size,
            PAGE_STRIDE=cache.keys.stride(0),
            KEYS_PER_SPLIT=_KEYS_PER_SPLIT,
            TILE_SPANS=max(triton.next_power_of_2(spans), 64),
            TILE_QUERIES=tiles.queries,
            TILE_KEYS=tiles.keys,
            TILE_DIM=tile_dim,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
        return parts[0] if splits == 1 else _merged(parts, log_sums)


def _merged(parts: Tensor, log_sums: Tensor) -> Tensor:
    splits, rows, heads, head_dim = parts.shape
    merged = parts.new_empty(rows, heads, head_dim)
    programs, tiles = row_tiling(rows * heads, head_dim, elements=2048)
    launch(merge_kernel, (programs,), parts, log_sums, merged, rows * heads, splits, **tiles)
    return merged


@triton.jit(do_not_specialize=["row_count", "span_count"])
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,  # [splits, rows, heads, HEAD_DIM]
    log_sums: tl.tensor,  # [splits, rows, heads]: the base-2 logarithm of each part's softmax denominator
    key_starts: tl.tensor,
    key_stops: tl.tensor,
    span_starts: tl.tensor,
    span_lengths: tl.tensor,
    table_offsets: tl.tensor,
    page_ids: tl.tensor,
    row_count: tl.tensor,
    span_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key head
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KEYS_PER_SPLIT: tl.constexpr,
    TILE_SPANS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    # The query heads that share a key head are folded into rows, so that each key is read once for all of them.
    spans = tl.arange(0, TILE_SPANS)
    lengths = tl.load(span_lengths + spans, spans < span_count, other=0)
    span, first_query = find_tile(lengths * GROUP, tl.program_id(0), TILE_QUERIES)
    if span >= span_count:
        return
    kv_head, split = tl.program_id(1), tl.program_id(2)
    folded = first_query + tl.arange(0, TILE_QUERIES)
    in_span = folded < tl.load(span_lengths + span) * GROUP
    rows = tl.load(span_starts + span) + folded // GROUP
    heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + folded % GROUP
    dims = tl.arange(0, TILE_DIM)[None, :]
    query_mask = in_span[:, None] & (dims < HEAD_DIM)
    query = tl.load(queries + heads[:, None] * HEAD_DIM + dims, query_mask, other=0.0)

    starts = tl.load(key_starts + rows, in_span, other=2**30)
    stops = tl.load(key_stops + rows, in_span, other=0)
    first_key, end_key = tl.min(starts), tl.max(stops)
    share = tl.maximum(tl.cdiv(end_key - first_key, tl.num_programs(2) * TILE_KEYS) * TILE_KEYS, KEYS_PER_SPLIT)
    first_key += split * share
    end_key = tl.minimum(end_key, first_key + share)
    stops = tl.minimum(stops, end_key)
    keys += kv_head * HEAD_DIM
    values += kv_head * HEAD_DIM
    table = page_ids + tl.load(table_offsets + span)

    peak = tl.full((TILE_QUERIES,), -1e30, tl.float32)  # finite, so that a row that sees nothing yet makes no NaN
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    attended = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    for start in dynamic_range(first_key, end_key, TILE_KEYS):
        positions = start + tl.arange(0, TILE_KEYS)
        read = tl.minimum(positions, end_key - 1).to(tl.uint32)  # Reading the last key again costs less than a mask.
        pages = tl.load(table + read // PAGE_SIZE).to(tl.int64)
        at = (pages * PAGE_STRIDE + read % PAGE_SIZE * (KV_HEADS * HEAD_DIM))[:, None] + dims
        key = _load_heads(keys + at, dims, HEAD_DIM)
        value = _load_heads(values + at, dims, HEAD_DIM)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * 1.4426950408889634  # log2(e), for exp2
        visible = (positions[None, :] >= starts[:, None]) & (positions[None, :] < stops[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        attended = tl.dot(weights.to(value.dtype), value, attended * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # An empty part keeps its low peak, and so has no weight in the merge.
    heads += split.to(tl.int64) * row_count * (KV_HEADS * GROUP)
    tl.store(parts + heads[:, None] * HEAD_DIM + dims, attended / total[:, None], query_mask)
    tl.store(log_sums + heads, peak + tl.log2(total), in_span)


@triton.jit
def _load_heads(pointers: tl.tensor, dims: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if dims.shape[1] == HEAD_DIM else tl.load(pointers, dims < HEAD_DIM, other=0.0)


@triton.jit(do_not_specialize=["row_count", "splits"])
def merge_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    outputs: tl.tensor,
    row_count: tl.tensor,  # of single heads
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    peak = tl.full((TILE_ROWS, 1), -1e30, tl.float32)
    total = tl.zeros((TILE_ROWS, 1), tl.float32)
    merged = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
    for split in dynamic_range(splits):
        heads = split * row_count + rows
        log_sum = tl.load(log_sums + heads, rows < row_count, other=0.0)
        new_peak = tl.maximum(peak, log_sum)
        weight, decay = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + weight
        merged = merged * decay + weight * tl.load(parts + heads * WIDTH + columns, mask, other=0.0).to(tl.float32)
        peak = new_peak
    tl.store(outputs + rows * WIDTH + columns, merged / total, mask)
