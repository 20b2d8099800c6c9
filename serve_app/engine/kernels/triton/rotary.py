"""The norms of queries, keys and values, their rotation and the cache write, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.kernels.attention import LayerCache
from serve_app.engine.kernels.triton.common import launch, row_tile, row_tiling

_TILE_ELEMENTS = 2048  # of each half of a head


def rotate_and_cache(
    qkv: Tensor, norms: Tensor, rotation: Tensor, cache: LayerCache, slots: Tensor, heads: int, eps: float
) -> Tensor:
    rows, projected_heads, head_dim = qkv.shape
    _, page_size, kv_heads, _ = cache.keys.shape
    page_stride, token_stride, head_stride, _ = cache.values.stride()
    queries = qkv.new_empty(rows, heads, head_dim)
    programs, tiles = row_tiling(rows, head_dim // 2, elements=_TILE_ELEMENTS)
    launch(
        rotate_and_cache_kernel,
        (programs, heads + 2 * kv_heads),
        *(qkv, norms, rotation, slots, queries, cache.keys, cache.values, rows, eps),
        HEADS=heads,
        KV_HEADS=kv_heads,
        PROJECTED_HEADS=projected_heads,
        PAGE_SIZE=page_size,
        PAGE_STRIDE=page_stride,
        TOKEN_STRIDE=token_stride,
        HEAD_STRIDE=head_stride,
        ROTATED=cache.rotated_pairs,
        **tiles,
    )
    return queries


@triton.jit(do_not_specialize=["row_count"])
def rotate_and_cache_kernel(
    qkv: tl.tensor,
    norms: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    row_count: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PROJECTED_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ROTATED: tl.constexpr,  # pairs that the cache holds of a key. The others are the value's: see `LayerCache`.
    WIDTH: tl.constexpr,  # half a head, since the rotation pairs each element with one in the other half
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = row_tile(row_count, WIDTH, TILE_ROWS, TILE_WIDTH)
    head = tl.program_id(1)  # through the queries, the keys and then the values
    is_value = head >= HEADS + KV_HEADS
    projected = tl.where(is_value, head - (HEADS + 2 * KV_HEADS - PROJECTED_HEADS), head)
    source = qkv + (rows * PROJECTED_HEADS + projected) * (2 * WIDTH) + columns
    low = tl.load(source, mask, other=0.0).to(tl.float32)
    high = tl.load(source + WIDTH, mask, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * WIDTH) + eps)[:, None]
    low = low * scale
    high = high * scale

    if head < HEADS + KV_HEADS:
        weights = norms + tl.where(head < HEADS, 0, 2 * WIDTH) + columns
        low *= tl.load(weights, columns < WIDTH, other=0.0)
        high *= tl.load(weights + WIDTH, columns < WIDTH, other=0.0)
        angles = rotation + rows * (2 * WIDTH) + columns
        cos = tl.load(angles, mask, other=0.0)
        sin = tl.load(angles + WIDTH, mask, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    if head < HEADS:
        if ROTATED < WIDTH:
            is_shared = mask & (columns >= ROTATED)
            unrotated = tl.load(rotation + rows * (2 * WIDTH) + columns, is_shared, other=1.0)  # the rotation's scale
            in_key = (columns >= ROTATED) & (columns < WIDTH)
            low *= unrotated * tl.load(norms + 2 * WIDTH + columns, in_key, other=1.0)
            high *= unrotated * tl.load(norms + 3 * WIDTH + columns, in_key, other=1.0)
        _store_head(queries + (rows * HEADS + head) * (2 * WIDTH) + columns, low, high, mask, WIDTH)
    else:
        slot = tl.load(slots + rows, rows < row_count, other=-1).to(tl.int64)
        in_page = slot % PAGE_SIZE * TOKEN_STRIDE + (head - HEADS) % KV_HEADS * HEAD_STRIDE
        at = slot // PAGE_SIZE * PAGE_STRIDE + in_page + columns
        if is_value:
            _store_head(values + at, low, high, mask & (slot >= 0), WIDTH)
        else:
            _store_head(keys + at, low, high, mask & (slot >= 0) & (columns < ROTATED), ROTATED)


@triton.jit
def _store_head(pointers: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(pointers, low, mask)
    tl.store(pointers + WIDTH, high, mask)
