"""Paged attention in Triton: one launch for all of a pass's spans, and one to merge their parts.

No grid depends on the context, so a recorded graph serves any length.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from serve_app.engine.kernels.attention import Attention, AttentionMetadata, LayerCache
from serve_app.engine.kernels.rows import RowFormat, Rows
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import Tiles, TileTable, attention_entry
from serve_app.engine.kernels.triton import rotary as rotary_triton
from serve_app.engine.kernels.triton.common import launch
from serve_app.engine.kernels.triton.flash import attention_kernel
from serve_app.engine.kernels.triton.merge import empty_parts, merge_parts
from serve_app.engine.kernels.triton.splits import Geometry, SplitPlan, plan_splits
from serve_app.engine.kernels.triton.wide_heads import wide_attention_kernel

_CHUNK = 2048  # keys. In bfloat16 a program's workspace is then 768 KiB.
_WIDE_WAVES = 4
_HEADROOM_BITS = {torch.float16: 15}  # Its largest number is just under 2^16.
_USUAL_HEADROOM_BITS = 60
_SMALLEST_TILE = 16  # that a product takes


class TritonAttention(Attention):
    name = "triton"
    capturable = True

    def __init__(self, target: Target, table: TileTable | None = None) -> None:
        self._target = target
        self._table = table or TileTable(target)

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

    def attend(
        self, queries: Tensor, cache: LayerCache, metadata: AttentionMetadata, format: RowFormat = "plain"
    ) -> Rows:
        rows, heads, head_dim = queries.shape
        _, page_size, kv_heads, key_dim = cache.keys.shape
        tiles = self._table.chosen(attention_entry(head_dim, key_dim, rows), queries.dtype)
        programs = self._target.multiprocessors * tiles.resident
        waves = _WIDE_WAVES if tiles.depth else 1
        geometry = Geometry(kv_heads, heads // kv_heads, tiles.rows, programs, waves)
        if geometry not in metadata.plans:
            metadata.plans[geometry] = plan_splits(metadata, geometry)
        plan: SplitPlan = metadata.plans[geometry]
        parts, log_sums = empty_parts(queries, plan, geometry)
        arguments = (
            *(queries, cache.keys, cache.values, parts, log_sums, metadata.key_starts, metadata.key_stops),
            *(metadata.span_starts, metadata.span_lengths, metadata.table_offsets, metadata.page_ids),
            *(plan.item_ends, plan.span_splits),
        )
        page_stride, token_stride, head_stride, _ = cache.values.stride()
        constants = {
            "KV_HEADS": kv_heads,
            "GROUP": geometry.group,
            "HEAD_DIM": head_dim,
            "KEY_DIM": key_dim,
            "PAGE_SIZE": page_size,
            "PAGE_STRIDE": page_stride,
            "TOKEN_STRIDE": token_stride,
            "HEAD_STRIDE": head_stride,
            "TILE_SPANS": len(plan.item_ends),
            "TILE_QUERIES": tiles.rows,
            "num_warps": tiles.warps,
        }
        if tiles.depth:
            _launch_wide(programs, tiles, queries, arguments, constants)
        else:
            _launch_flash(plan.most_items, tiles, arguments, constants)
        merged = merge_parts(queries, parts, log_sums, plan, geometry, format)
        if isinstance(merged, Tensor):
            return merged.view_as(queries)
        return merged


def _launch_flash(programs: int, tiles: Tiles, arguments: tuple[Tensor, ...], constants: dict[str, Any]) -> None:
    launch(
        attention_kernel,
        (programs,),
        *arguments,
        **constants,
        TILE_KEYS=tiles.columns,
        TILE_DIM=max(triton.next_power_of_2(constants["HEAD_DIM"]), _SMALLEST_TILE),
        TILE_KEY_DIM=max(triton.next_power_of_2(constants["KEY_DIM"]), _SMALLEST_TILE),
        num_stages=_paged_stages(tiles),
    )


def _launch_wide(
    programs: int, tiles: Tiles, queries: Tensor, arguments: tuple[Tensor, ...], constants: dict[str, Any]
) -> None:
    weights = queries.new_empty(programs, tiles.rows, _CHUNK)
    launch(
        wide_attention_kernel,
        (programs,),
        *arguments,
        weights,
        constants["HEAD_DIM"],
        **constants,
        CHUNK=_CHUNK,
        HEADROOM=_HEADROOM_BITS.get(queries.dtype, _USUAL_HEADROOM_BITS),
        PAGED_STAGES=_paged_stages(tiles),
        TILE_COLUMNS=tiles.columns,
        TILE_DEPTH=tiles.depth,
        num_stages=tiles.stages,
    )


def _paged_stages(tiles: Tiles) -> int:
    """In a loop that looks its pages up, Triton spends half of the stages on the page table."""
    return 2 * tiles.stages - 1
