"""Attention for one request: queries [rows, heads, head_dim] over keys and values [kv_heads, length, head_dim]."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_QUERY_TILE = 256


@dataclass(frozen=True)
class AttentionMetadata:
    """The first and last key that each query of an encoded span sees. Neither falls from one query to the next."""

    first: list[int]
    last: list[int]
    bounds: Tensor  # the same, as [2, rows, 1]

    @classmethod
    def of(cls, rows: range, window: int | None, two_way: Sequence[range], device: torch.device) -> "AttentionMetadata":
        """`rows` and `two_way` are positions. Keys are counted from the oldest that the layer still holds."""
        oldest = max(rows.start - window + 1, 0) if window else 0
        first = [max(row - window + 1, 0) - oldest for row in rows] if window else [0] * len(rows)
        last = [row - oldest for row in rows]
        for image in two_way:
            for row in image:
                first[row - rows.start] = min(first[row - rows.start], image.start - oldest)
                last[row - rows.start] = image.stop - 1 - oldest
        return cls(first, last, torch.tensor([first, last])[..., None].to(device, non_blocking=True))

    def tile(self, start: int, stop: int, device: torch.device) -> tuple[slice, Tensor]:
        """The keys that some of these queries see, and a mask over them: never one of prompt by prompt."""
        keys = slice(self.first[start], self.last[stop - 1] + 1)
        places = torch.arange(keys.start, keys.stop, device=device)
        first, last = self.bounds[:, start:stop].to(device)
        return keys, (places >= first) & (places <= last)


def attend(queries: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata | None, out: Tensor) -> None:
    """Never repeats a key head. Without `metadata` every query sees every key."""
    rows, kv_heads = len(queries), len(keys)
    grouped, results = (each.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3) for each in (queries, out))
    if metadata is None:  # The heads that share a key head become more rows of one head.
        folded = scaled_dot_product_attention(grouped.flatten(1, 2)[None], keys[None], values[None], scale=1.0)
        results.copy_(folded[0].unflatten(1, (-1, rows)))
        return
    for start in range(0, rows, _QUERY_TILE):
        stop = min(start + _QUERY_TILE, rows)
        seen, mask = metadata.tile(start, stop, queries.device)
        k, v = (each[:, None, seen].expand(-1, grouped.shape[1], -1, -1) for each in (keys, values))
        results[:, :, start:stop] = scaled_dot_product_attention(grouped[:, :, start:stop], k, v, mask, scale=1.0)


def attend_reference(
    queries: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata | None, out: Tensor
) -> None:
    """The plain twin: one head at a time, in float32."""
    rows, heads, _ = queries.shape
    for start in range(0, rows, _QUERY_TILE):
        stop = min(start + _QUERY_TILE, rows)
        seen, mask = metadata.tile(start, stop, queries.device) if metadata else (slice(None), None)
        for head in range(heads):
            kv_head = head * len(keys) // heads
            scores = queries[start:stop, head].float() @ keys[kv_head, seen].float().T
            scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
            out[start:stop, head] = scores.softmax(dim=-1) @ values[kv_head, seen].float()
