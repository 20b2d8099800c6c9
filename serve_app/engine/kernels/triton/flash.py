"""Attention in one loop over the keys, with the output in registers throughout, as in FlashAttention."""

import triton
import triton.language as tl

from serve_app.engine.kernels.triton.common import dynamic_range
from serve_app.engine.kernels.triton.splits import LOG2_E, LOWEST_PEAK, key_offsets, keys_of_split, locate_item


@triton.jit
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    key_starts: tl.tensor,
    key_stops: tl.tensor,
    span_starts: tl.tensor,
    span_lengths: tl.tensor,
    table_offsets: tl.tensor,
    page_ids: tl.tensor,
    item_ends: tl.tensor,
    span_splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key head
    HEAD_DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,  # less than HEAD_DIM if the cache holds only a key's rotated numbers
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TILE_SPANS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEY_DIM: tl.constexpr,
) -> None:
    item = tl.program_id(0)
    ends = tl.load(item_ends + tl.arange(0, TILE_SPANS))
    if item >= tl.max(ends):
        return
    span, split, kv_head, rows, heads, query_count = locate_item(
        item, ends, span_starts, span_lengths, KV_HEADS, GROUP, TILE_QUERIES
    )
    queries += (rows.to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * HEAD_DIM
    dims = tl.arange(0, TILE_DIM)[None, :]
    key_dims = tl.arange(0, TILE_KEY_DIM)[None, :]
    if KEY_DIM == HEAD_DIM:
        query = _load_heads(queries + dims, dims, HEAD_DIM)
    else:
        # The rotated numbers open each half of a head. The others meet the value, which is then read only once.
        rotated = key_dims // (KEY_DIM // 2) * (HEAD_DIM // 2) + key_dims % (KEY_DIM // 2)
        query = _load_heads(queries + rotated, key_dims, KEY_DIM)
        is_unrotated = (dims % (HEAD_DIM // 2) >= KEY_DIM // 2) & (dims < HEAD_DIM)
        unrotated_query = tl.load(queries + dims, is_unrotated, other=0.0)

    starts = tl.load(key_starts + rows)
    stops = tl.load(key_stops + rows)
    first_key, end_key = keys_of_split(starts, stops, split, tl.load(span_splits + span), TILE_KEYS)
    stops = tl.minimum(stops, end_key)
    keys += kv_head * HEAD_STRIDE
    values += kv_head * HEAD_STRIDE
    table = page_ids + tl.load(table_offsets + span)

    peak = tl.full((TILE_QUERIES,), LOWEST_PEAK, tl.float32)
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    attended = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    for start in dynamic_range(first_key, end_key, TILE_KEYS):
        positions = start + tl.arange(0, TILE_KEYS)
        at = key_offsets(table, positions, end_key, PAGE_SIZE, PAGE_STRIDE, TOKEN_STRIDE)
        key = _load_heads(keys + at + key_dims, key_dims, KEY_DIM)
        value = _load_heads(values + at + dims, dims, HEAD_DIM)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if KEY_DIM != HEAD_DIM:
            scores = tl.dot(unrotated_query, tl.trans(value), scores, input_precision="ieee")
        visible = (positions[None, :] >= starts[:, None]) & (positions[None, :] < stops[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * LOG2_E)
        weights = tl.exp2(scores * LOG2_E - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        attended = tl.dot(weights.to(value.dtype), value, attended * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # An empty part keeps its low peak, and so has no weight in the merge.
    lines = tl.arange(0, TILE_QUERIES)
    parts += item.to(tl.int64) * (TILE_QUERIES * HEAD_DIM)
    mask = (lines[:, None] < query_count) & (dims < HEAD_DIM)
    tl.store(parts + (lines[:, None] * HEAD_DIM + dims), attended * (1 / total)[:, None], mask)
    tl.store(log_sums + item * TILE_QUERIES + lines, peak + tl.log2(total))


@triton.jit
def _load_heads(pointers: tl.tensor, dims: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if dims.shape[1] == WIDTH else tl.load(pointers, dims < WIDTH, other=0.0)
