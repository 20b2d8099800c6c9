"""Cut a pass's attention into items of about equal work.

An item is one tile of a span's queries, for one key head, over one split of its keys. A canvas has too few tiles to
occupy a card, so its keys are split. The plan is made on the device, since a graph serves any contexts and spans.

A span's items are in the order of split, key head and tile, so neighbours read the same keys at about the same time.
Each writes one *part*: a line of output for each of its queries.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.attention import AttentionMetadata
from serve_app.engine.kernels.triton.common import launch

LOWEST_PEAK = tl.constexpr(-1e30)  # finite, so that a row that sees nothing yet makes no NaN
LOG2_E = tl.constexpr(1.4426950408889634)
_MAX_SPLITS = 64
_FEWEST_KEYS = 64  # in a split
_PLANNED_ROWS = 32  # by one program


@dataclass(frozen=True)
class Geometry:
    kv_heads: int
    group: int  # query heads for each key head
    tile_queries: int
    programs: int  # that the card runs at once
    waves: int  # the most items that splitting may make for each of them


@dataclass(frozen=True)
class SplitPlan:
    item_ends: Tensor  # [spans, padded]: how many items there are up to each span's end
    span_splits: Tensor  # [spans, padded]
    # [rows, 3]: each row's splits, which are 0 for padding; the line of its first head in its first part; and the
    # lines from there to the next key head's.
    row_parts: Tensor
    most_items: int


def plan_splits(metadata: AttentionMetadata, geometry: Geometry) -> SplitPlan:
    rows = len(metadata.slots)
    spans = len(metadata.span_starts)
    padded_spans = max(triton.next_power_of_2(spans), 64)
    most_tiles = rows * geometry.group // geometry.tile_queries + min(spans, rows)  # Each span may end in a short one.
    plan = SplitPlan(
        item_ends=metadata.slots.new_empty(padded_spans),
        span_splits=metadata.slots.new_empty(padded_spans),
        row_parts=metadata.slots.new_empty(rows, 3),
        most_items=most_tiles * geometry.kv_heads + geometry.programs * geometry.waves,
    )
    launch(
        plan_kernel,
        (triton.cdiv(rows, _PLANNED_ROWS),),
        *(metadata.span_starts, metadata.span_lengths, metadata.key_starts, metadata.key_stops),
        *(plan.item_ends, plan.span_splits, plan.row_parts, rows, spans),
        KV_HEADS=geometry.kv_heads,
        GROUP=geometry.group,
        PROGRAMS=geometry.programs,
        WAVES=geometry.waves,
        MAX_SPLITS=_MAX_SPLITS,
        # Writing a part and merging it moves as many bytes as reading one key for each of its queries.
        FEWEST_KEYS=max(2 * geometry.tile_queries, _FEWEST_KEYS),
        TILE_QUERIES=geometry.tile_queries,
        TILE_SPANS=padded_spans,
        TILE_ROWS=_PLANNED_ROWS,
    )
    return plan


@triton.jit(do_not_specialize=["row_count", "span_count"])
def plan_kernel(
    span_starts: tl.tensor,
    span_lengths: tl.tensor,
    key_starts: tl.tensor,
    key_stops: tl.tensor,
    item_ends: tl.tensor,
    span_splits: tl.tensor,
    row_parts: tl.tensor,
    row_count: tl.tensor,
    span_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PROGRAMS: tl.constexpr,
    WAVES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    FEWEST_KEYS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_SPANS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    spans = tl.arange(0, TILE_SPANS)
    starts = tl.load(span_starts + spans, spans < span_count, other=0)
    lengths = tl.load(span_lengths + spans, spans < span_count, other=0)
    first_keys = tl.load(key_starts + starts, lengths > 0, other=0)
    keys = tl.load(key_stops + starts + lengths - 1, lengths > 0, other=0) - first_keys
    tiles = tl.cdiv(lengths * GROUP, TILE_QUERIES)
    work = tl.maximum(tl.sum(tiles.to(tl.int64) * keys) * KV_HEADS, 1)

    # Each span is split in proportion to its keys. Of the numbers of waves, take the one that would end soonest.
    splits = tl.full((TILE_SPANS,), 1, tl.int32)
    soonest = tl.full((), 2**31 - 1, tl.int32)
    for waves in range(1, WAVES + 1):
        tried = (keys.to(tl.int64) * (PROGRAMS * waves) // work).to(tl.int32)
        tried = tl.maximum(tl.minimum(tl.minimum(tried, keys // FEWEST_KEYS), MAX_SPLITS), 1)
        duration = tl.cdiv(tl.sum(tiles * tried) * KV_HEADS, PROGRAMS) * (tl.max(keys // tried) + FEWEST_KEYS)
        splits = tl.where(duration < soonest, tried, splits)
        soonest = tl.minimum(duration, soonest)
    items = splits * KV_HEADS * tiles
    ends = tl.cumsum(items, 0)
    if tl.program_id(0) == 0:
        tl.store(item_ends + spans, ends)
        tl.store(span_splits + spans, splits)

    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    within = rows[:, None] - starts[None, :]
    is_own = (within >= 0) & (within < lengths[None, :])
    first_lines = (ends - items)[None, :] * TILE_QUERIES + within * GROUP
    row_parts += 3 * rows
    tl.store(row_parts, tl.sum(tl.where(is_own, splits[None, :], 0), 1), rows < row_count)
    tl.store(row_parts + 1, tl.sum(tl.where(is_own, first_lines, 0), 1), rows < row_count)
    tl.store(row_parts + 2, tl.sum(tl.where(is_own, tiles[None, :] * TILE_QUERIES, 0), 1), rows < row_count)


@triton.jit
def locate_item(
    item: tl.tensor,
    item_ends: tl.tensor,  # loaded
    span_starts: tl.tensor,
    span_lengths: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Its span, split and key head; the row and the head of each of its queries; and how many of those exist.

    The query heads that share a key head are folded into rows, so that each key is read once for all of them. A query
    that does not exist repeats the span's last.
    """
    span = tl.sum((item_ends <= item).to(tl.int32))
    item -= tl.max(tl.where(item_ends <= item, item_ends, 0))
    span_queries = tl.load(span_lengths + span) * GROUP
    tiles = tl.cdiv(span_queries, TILE_QUERIES)
    first_query = item % tiles * TILE_QUERIES
    kv_head = item // tiles % KV_HEADS
    split = item // tiles // KV_HEADS
    folded = tl.minimum(first_query + tl.arange(0, TILE_QUERIES), span_queries - 1)
    rows = tl.load(span_starts + span) + folded // GROUP
    heads = kv_head * GROUP + folded % GROUP
    return span, split, kv_head, rows, heads, span_queries - first_query


@triton.jit
def keys_of_split(
    starts: tl.tensor, stops: tl.tensor, split: tl.tensor, splits: tl.tensor, MULTIPLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the split starts and stops, among the keys that any of the tile's queries sees."""
    first_key = tl.min(starts)
    end_key = tl.max(stops)
    share = tl.cdiv(end_key - first_key, splits * MULTIPLE) * MULTIPLE
    first_key += split * share
    return first_key, tl.minimum(end_key, first_key + share)


@triton.jit
def key_offsets(
    table: tl.tensor,
    positions: tl.tensor,
    end_key: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
) -> tl.tensor:
    """[keys, 1]: where each lies in the cache."""
    read = tl.minimum(positions, end_key - 1).to(tl.uint32)  # Reading the last key again costs less than a mask.
    pages = tl.load(table + read // PAGE_SIZE).to(tl.int64)
    return (pages * PAGE_STRIDE + read % PAGE_SIZE * TOKEN_STRIDE)[:, None]
