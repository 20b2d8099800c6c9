"""Attention over a paged cache, and the norms, rotation and cache write that come before it."""

from collections.abc import Hashable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from serve_app.engine.kernels.norms import rms_norm
from serve_app.engine.kernels.rows import RowFormat, Rows

_QUERY_TILE = 256  # so that a mask is never prompt by prompt


@dataclass(frozen=True)
class LayerCache:
    """Both have the same strides.

    Where one projection gives both the key and the value, the numbers of a key that are not rotated are the value's,
    times the weight of the key's norm. The queries then take that weight, and `keys` has only the rotated numbers:
    those that open the first half of a head, and then those that open the second.
    """

    keys: Tensor  # [pages, page_size, kv_heads, head_dim or fewer]
    values: Tensor  # [pages, page_size, kv_heads, head_dim]

    @classmethod
    def within(cls, memory: Tensor, key_dim: int) -> "LayerCache":
        """`memory` is [pages, page_size, kv_heads, key_dim + head_dim]."""
        return cls(memory[..., :key_dim], memory[..., key_dim:])

    @property
    def rotated_pairs(self) -> int:
        return self.keys.shape[-1] // 2

    @property
    def shares_values(self) -> bool:
        return self.keys.shape[-1] < self.values.shape[-1]


@dataclass(frozen=True)
class AttentionMetadata:
    """Where a pass's rows write and what they see, in one kind of layer. All are int32.

    A span is consecutive rows of one request. Each row sees one range of its request's positions, and that range is
    the only difference between causal rows, canvases, images and sliding windows.
    """

    slots: Tensor  # [rows]: page * page_size + offset in the page, or -1 for a row of padding
    key_starts: Tensor  # [rows]
    key_stops: Tensor  # [rows]
    span_starts: Tensor  # [spans]
    span_lengths: Tensor  # [spans]: 0 for a span of padding
    table_offsets: Tensor  # [spans]: a span's position p is in page `page_ids[offset + p // page_size]`
    page_ids: Tensor  # the requests' page tables, end to end

    def to(self, device: torch.device) -> "AttentionMetadata":
        return AttentionMetadata(*(getattr(self, field.name).to(device) for field in fields(self)))

    @cached_property
    def plans(self) -> dict[Hashable, Any]:
        """What a backend has worked out in the pass's first layer of this kind, for the others."""
        return {}

    @cached_property
    def spans(self) -> list[tuple[slice, int, list[int], list[int]]]:
        """Each span's rows, table offset, key starts and key stops, on the host. Reading them waits for the device."""
        starts = self.key_starts.tolist()
        stops = self.key_stops.tolist()
        bounds = zip(self.span_starts.tolist(), self.span_lengths.tolist(), self.table_offsets.tolist(), strict=True)
        spans = [(slice(start, start + length), offset) for start, length, offset in bounds if length]
        return [(rows, offset, starts[rows], stops[rows]) for rows, offset in spans]


class Attention:
    """One call of torch's fused attention for each span, over a gathered copy of its pages."""

    name = "torch"
    capturable = False

    def rotate_and_cache(
        self,
        qkv: Tensor,  # [rows, heads + 2 * kv_heads, head_dim], or with one set of kv_heads for both keys and values
        norms: Tensor,  # [2, head_dim]: for queries and for keys
        rotation: Tensor,  # [rows, 2, head_dim / 2]: cosines and sines
        cache: LayerCache,
        metadata: AttentionMetadata,
        heads: int,
        eps: float,
    ) -> Tensor:
        """Write the keys and values to their slots, and return the queries [rows, heads, head_dim]."""
        _, page_size, kv_heads, _ = cache.keys.shape
        normed = rms_norm(qkv.float(), None, eps)
        queries = _rotate(normed[:, :heads], norms[0], rotation)
        keys = _rotate(normed[:, heads : heads + kv_heads], norms[1], rotation)
        if cache.shares_values:
            pairs = cache.rotated_pairs
            unrotated_weights = _halves(norms[1]) * rotation[:, :1]  # Their cosine is the rotation's scale.
            _halves(queries)[..., pairs:] *= unrotated_weights[:, None, :, pairs:]
            keys = _halves(keys)[..., :pairs].flatten(-2)
        for rows, *_ in metadata.spans:
            slots = metadata.slots[rows] // page_size, metadata.slots[rows] % page_size
            cache.keys[slots] = keys[rows].to(qkv.dtype)
            cache.values[slots] = normed[rows, -kv_heads:].to(qkv.dtype)
        return queries.to(qkv.dtype)

    def attend(
        self, queries: Tensor, cache: LayerCache, metadata: AttentionMetadata, format: RowFormat = "plain"
    ) -> Rows:
        """[rows, heads, head_dim], at a scale of 1. Rounded rows are [rows, heads * head_dim]."""
        attended = torch.zeros_like(queries)
        for rows, offset, starts, stops in metadata.spans:
            seen = range(starts[0], stops[-1])  # Neither bound ever falls from one row to the next.
            keys = _gather(cache.keys, metadata.page_ids, offset, seen)
            values = _gather(cache.values, metadata.page_ids, offset, seen)
            if cache.shares_values:
                keys = _whole_keys(keys, values)
            if (starts[0], stops[0]) == (starts[-1], stops[-1]):
                _attend_to_all(queries[rows], keys, values, attended[rows])
                continue
            for first in range(0, len(starts), _QUERY_TILE):
                last = min(first + _QUERY_TILE, len(starts)) - 1
                tile = slice(rows.start + first, rows.start + last + 1)
                positions = torch.arange(starts[first], stops[last], device=queries.device)
                mask = (positions >= metadata.key_starts[tile, None]) & (positions < metadata.key_stops[tile, None])
                visible = slice(starts[first] - seen.start, stops[last] - seen.start)
                _attend_masked(queries[tile], keys[:, visible], values[:, visible], mask, attended[tile])
        return attended


def _rotate(heads: Tensor, weight: Tensor, rotation: Tensor) -> Tensor:
    """The norm's weight is multiplied into the cosines and sines, which are far fewer than the heads."""
    half = heads.shape[-1] // 2
    cos, sin = (rotation[:, :, None] * weight.view(2, half))[:, None].unbind(2)  # each [rows, 1, 2, half]
    rotated = heads * cos.flatten(2)
    rotated[..., :half].addcmul_(heads[..., half:], sin[:, :, 1], value=-1)
    rotated[..., half:].addcmul_(heads[..., :half], sin[:, :, 0])
    return rotated


def _halves(heads: Tensor) -> Tensor:
    return heads.unflatten(-1, (2, -1))


def _whole_keys(rotated: Tensor, values: Tensor) -> Tensor:
    keys = values.clone()
    _halves(keys)[..., : rotated.shape[-1] // 2] = _halves(rotated)
    return keys


def _gather(pages: Tensor, page_ids: Tensor, offset: int, positions: range) -> Tensor:
    """[kv_heads, positions, head_dim]"""
    page_size = pages.shape[1]
    first, skipped = divmod(positions.start, page_size)
    table = page_ids[offset + first : offset + positions[-1] // page_size + 1]
    return pages.index_select(0, table).flatten(0, 1)[skipped : skipped + len(positions)].transpose(0, 1)


def _by_key_head(heads: Tensor, kv_heads: int) -> Tensor:
    """[rows, heads, head_dim] as [kv_heads, heads for each, rows, head_dim]"""
    return heads.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)


def _attend_to_all(queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    """The heads that share a key head become more rows of one head, so no key is repeated."""
    folded = _by_key_head(queries, len(keys)).flatten(1, 2)
    attended = scaled_dot_product_attention(folded[None], keys[None], values[None], scale=1.0)
    _by_key_head(out, len(keys)).copy_(attended[0].unflatten(1, (-1, len(queries))))


def _attend_masked(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, out: Tensor) -> None:
    """One call for each head of a group. With keys expanded to all of them, torch 2.13 misreads the mask on CUDA."""
    queries_by_head = _by_key_head(queries, len(keys)).unbind(1)
    out_by_head = _by_key_head(out, len(keys)).unbind(1)
    for own, attended in zip(queries_by_head, out_by_head, strict=True):
        attended.copy_(scaled_dot_product_attention(own[None], keys[None], values[None], mask, scale=1.0)[0])
