"""Attention for heads so wide that a tile's output does not fit in registers: two plain products for each chunk.

The first product writes a chunk of keys' softmax weights to the program's own workspace. The second multiplies them by
the values, a slice of the head at a time. Each program takes item after item, so the workspace depends on the card and
never on the context or the batch.

Weights are relative to a reference score. A running peak would make each step of the second product rescale its sums.
The reference is the first peak that a query meets, and if a later score is so much higher that its weight might
overflow, the chunk is weighed again.

The loops are shaped for ptxas. Whatever is hoisted out of an outer loop takes registers that the products need, and an
inner loop that might not run at all gets its tensor instructions serialised.
"""

import triton
import triton.language as tl

from serve_app.engine.kernels.triton.common import dynamic_range
from serve_app.engine.kernels.triton.splits import LOG2_E, LOWEST_PEAK, key_offsets, keys_of_split, locate_item


@triton.jit(do_not_specialize=["head_dim"])
def wide_attention_kernel(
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
    weights: tl.tensor,  # [programs, TILE_QUERIES, CHUNK]
    head_dim: tl.tensor,  # HEAD_DIM again. ptxas unrolls a loop whose length it knows, and then spills.
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    HEADROOM: tl.constexpr,  # the bits by which a weight may exceed 1
    PAGED_STAGES: tl.constexpr,
    TILE_SPANS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,  # keys in the first product, and a slice of the head in the second
    TILE_DEPTH: tl.constexpr,  # the other way round
) -> None:
    weights += tl.program_id(0) * (TILE_QUERIES * CHUNK)
    item_count = tl.load(item_ends + TILE_SPANS - 1)
    for item in dynamic_range(tl.program_id(0), item_count, tl.num_programs(0), disable_licm=True):
        ends = tl.load(item_ends + tl.arange(0, TILE_SPANS))
        span, split, kv_head, rows, heads, _ = locate_item(
            item, ends, span_starts, span_lengths, KV_HEADS, GROUP, TILE_QUERIES
        )
        own_queries = queries + ((rows.to(tl.int64) * (KV_HEADS * GROUP) + heads) * HEAD_DIM)[:, None]
        own_keys = keys + kv_head * HEAD_STRIDE
        own_values = values + kv_head * HEAD_STRIDE
        table = page_ids + tl.load(table_offsets + span)
        part = parts + tl.cast(item, tl.int64) * (TILE_QUERIES * HEAD_DIM)

        starts = tl.load(key_starts + rows)
        stops = tl.load(key_stops + rows)
        first_key, end_key = keys_of_split(starts, stops, split, tl.load(span_splits + span), TILE_DEPTH)
        # An empty split must write its part too, so it takes one key that nobody sees.
        stops = tl.where(first_key < end_key, tl.minimum(stops, end_key), 0)
        first_key = tl.minimum(first_key, end_key - 1)

        reference = tl.full((TILE_QUERIES,), LOWEST_PEAK, tl.float32)
        total = tl.zeros((TILE_QUERIES,), tl.float32)
        for chunk_start in dynamic_range(first_key, end_key, CHUNK, disable_licm=True):
            chunk_length = tl.maximum(tl.minimum(end_key - chunk_start, CHUNK), 1)
            peak = reference
            mass = tl.zeros((TILE_QUERIES,), tl.float32)
            excess = tl.full((), float("inf"), tl.float32)
            while excess > HEADROOM:
                total *= tl.exp2(reference - peak)
                reference = peak
                mass = tl.zeros((TILE_QUERIES,), tl.float32)
                for column in dynamic_range(0, chunk_length, TILE_COLUMNS, disable_licm=True):
                    positions = chunk_start + column + tl.arange(0, TILE_COLUMNS)
                    at = key_offsets(table, positions, end_key, PAGE_SIZE, PAGE_STRIDE, TOKEN_STRIDE)
                    scores = _scores(own_queries, own_keys, own_values, at, head_dim, HEAD_DIM, KEY_DIM, TILE_DEPTH)
                    visible = (positions[None, :] >= starts[:, None]) & (positions[None, :] < stops[:, None])
                    scores = tl.where(visible, scores, float("-inf"))
                    peak = tl.maximum(peak, tl.max(scores, 1) * LOG2_E)
                    reference = tl.where(reference == LOWEST_PEAK, peak, reference)
                    weight = tl.exp2(scores * LOG2_E - reference[:, None])
                    mass += tl.sum(weight, 1)
                    tl.store(_tile(weights + column, CHUNK, TILE_QUERIES, TILE_COLUMNS), weight)
                tl.debug_barrier()  # Threads read each other's weights.
                excess = tl.max(peak - reference)

            earlier_total = total
            total += mass
            for first_dim in dynamic_range(0, HEAD_DIM, TILE_COLUMNS, disable_licm=True):
                attended = tl.zeros((TILE_QUERIES, TILE_COLUMNS), tl.float32)
                if chunk_start > first_key:
                    earlier = tl.load(_tile(part + first_dim, HEAD_DIM, TILE_QUERIES, TILE_COLUMNS))
                    attended = earlier.to(tl.float32) * earlier_total[:, None]
                for offset in dynamic_range(0, chunk_length, TILE_DEPTH, num_stages=PAGED_STAGES):
                    read = chunk_start + offset + tl.arange(0, TILE_DEPTH)
                    read_at = key_offsets(table, read, end_key, PAGE_SIZE, PAGE_STRIDE, TOKEN_STRIDE)
                    value = tl.load(own_values + first_dim + read_at + tl.arange(0, TILE_COLUMNS)[None, :])
                    weighed = tl.load(_tile(weights + offset, CHUNK, TILE_QUERIES, TILE_DEPTH))
                    attended = tl.dot(weighed, value, attended, input_precision="ieee")
                attended *= (1 / tl.where(total == 0, 1.0, total))[:, None]
                tl.store(_tile(part + first_dim, HEAD_DIM, TILE_QUERIES, TILE_COLUMNS), attended)
            tl.debug_barrier()  # The next chunk overwrites the weights.
        log_sum = reference + tl.log2(tl.where(total == 0, 1.0, total))
        tl.store(log_sums + item * TILE_QUERIES + tl.arange(0, TILE_QUERIES), log_sum)


@triton.jit
def _tile(corner: tl.tensor, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return corner + tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _scores(
    queries: tl.tensor,  # [queries, 1]
    keys: tl.tensor,
    values: tl.tensor,
    at: tl.tensor,  # [keys, 1]
    head_dim: tl.tensor,
    HEAD_DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> tl.tensor:
    depth = tl.arange(0, TILE_DEPTH)[None, :]
    scores = tl.zeros((queries.shape[0], at.shape[0]), tl.float32)
    for first in dynamic_range(0, tl.maximum(head_dim, 1), TILE_DEPTH):
        # The rotated numbers open each half of a head. The others are the value's.
        half = first // (HEAD_DIM // 2)
        within = first % (HEAD_DIM // 2)
        source = tl.where(within < KEY_DIM // 2, keys + half * (KEY_DIM // 2) + within, values + first)
        key = tl.load(tl.multiple_of(source, 16) + at + depth)
        scores = tl.dot(tl.load(queries + first + depth), tl.trans(key), scores, input_precision="ieee")
    return scores
