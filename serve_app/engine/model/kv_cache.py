"""One request's keys and values, and the copies of them that the prefix cache keeps."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from serve_app.engine.model.weights import AttentionShape, Weights


@dataclass(eq=False)
class Segment:
    """Keys and values by layer, each [2, kv_heads, tokens, head_dim]."""

    start: int
    layers: dict[int, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class Snapshot:
    """All that is needed to go on from `length` tokens.

    A sliding layer cannot be cut back to a shorter prefix, so each snapshot has a window of its own.
    Full layers can, so snapshots of one conversation share the earlier part of their history.
    """

    length: int
    window: Segment
    history: list[Segment]

    @classmethod
    def after(cls, parent: "Snapshot | None", length: int) -> "Snapshot":
        """Empty, until a forward pass fills it."""
        history, start = (parent.history, parent.length) if parent else ([], 0)
        return cls(length, Segment(0), [*history, Segment(start)])


class CacheLayout:
    """Sizes, known without touching a tensor."""

    def __init__(self, weights: Weights, canvas_length: int) -> None:
        self._shapes = [layer.shape for layer in weights.layers]
        self._canvas_length = canvas_length
        self._item_bytes = weights.dtype.itemsize

    def slots(self, shape: AttentionShape, tokens: int) -> int:
        """The tokens that a layer keeps, and room after them for a canvas."""
        return _held(shape, tokens) + self._canvas_length

    def request_bytes(self, tokens: int) -> int:
        return sum(self._slot_bytes(shape) * self.slots(shape, tokens) for shape in self._shapes)

    def window_bytes(self, tokens: int) -> int:
        return sum(self._slot_bytes(shape) * _held(shape, tokens) for shape in self._shapes if shape.window)

    def history_bytes(self, tokens: int) -> int:
        return sum(self._slot_bytes(shape) * tokens for shape in self._shapes if not shape.window)

    def _slot_bytes(self, shape: AttentionShape) -> int:
        return 2 * shape.kv_heads * shape.head_dim * self._item_bytes


class KVCache:
    """A canvas is written just after the kept tokens, so a step reads one slice and copies nothing old."""

    def __init__(self, weights: Weights, layout: CacheLayout, tokens: int) -> None:
        self._shapes = [layer.shape for layer in weights.layers]
        self._buffers = [
            torch.empty(
                (2, layer.shape.kv_heads, layout.slots(layer.shape, tokens), layer.shape.head_dim),
                dtype=weights.dtype,
                device=layer.device,
            )
            for layer in weights.layers
        ]

    def beside(self, layer: int, position: int, keys: Tensor, values: Tensor) -> Tensor:
        """The layer's tokens before `position`, then these. They are kept only until the next write."""
        held = _held(self._shapes[layer], position)
        seen = self._buffers[layer][:, :, : held + len(keys)]
        seen[0, :, held:] = keys.transpose(0, 1)
        seen[1, :, held:] = values.transpose(0, 1)
        return seen

    def extend(self, layer: int, position: int, keys: Tensor, values: Tensor) -> Tensor:
        """Like `beside`, but keeps them."""
        shape, buffer = self._shapes[layer], self._buffers[layer]
        kept = _held(shape, position + len(keys))
        if kept == position + len(keys):
            return self.beside(layer, position, keys, values)
        seen = torch.cat([buffer[:, :, : _held(shape, position)], torch.stack([keys, values]).transpose(1, 2)], dim=2)
        buffer[:, :, :kept] = seen[:, :, seen.shape[2] - kept :]
        return seen

    def save(self, layer: int, snapshot: Snapshot) -> None:
        shape = self._shapes[layer]
        segment = snapshot.window if shape.window else snapshot.history[-1]
        segment.layers[layer] = self._buffers[layer][:, :, segment.start : _held(shape, snapshot.length)].clone()

    def restore(self, snapshot: Snapshot) -> None:
        for segment in (snapshot.window, *snapshot.history):
            for layer, saved in segment.layers.items():
                self._buffers[layer][:, :, segment.start : segment.start + saved.shape[2]] = saved


def _held(shape: AttentionShape, tokens: int) -> int:
    return min(tokens, shape.window - 1) if shape.window else tokens
