"""Where each field of a pass lies in one array of 32-bit words, so that a single copy takes them all to the device.

A field's place depends only on the batch's size, which lets a graph read it. The page tables, whose length varies,
come last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 4  # words. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.

# Each field with its value for padding, whose type is the field's. Padding is cheap: it takes its best token.
Fields = dict[str, int | float]
_BY_ROW: Fields = {"token_ids": 0, "positions": -1, "is_canvas": 0, "adapter_slots": 0}
_BY_CAUSAL_ROW: Fields = {"is_image": 0}
_BY_SPAN: Fields = {"span_starts": 0, "span_lengths": 0, "carried_rows": 0}
_BY_CANVAS_ROW: Fields = {
    "scheduled_temperatures": 1.0,
    "uniforms": 0.0,
    "temperatures": 0.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "entropy_bounds": 0.0,
    "canvas_starts": 0,
    "canvas_stops": 0,
}
_BY_DRAW: Fields = {
    "draw.rows": 0,
    "draw.noise_places": 0,
    "draw.temperatures": 0.0,
    "draw.top_k": 0,
    "draw.top_p": 1.0,
    "draw.min_p": 0.0,
    "draw.mask_indices": -1,
    "draw.count_slots": -1,
    "draw.uncounted": 0,
    "draw.repetition_penalties": 1.0,
    "draw.frequency_penalties": 0.0,
    "draw.presence_penalties": 0.0,
}


class BatchSize(NamedTuple):
    """Rows on canvases, causal rows and spans, padding included."""

    canvas: int
    causal: int
    spans: int

    @property
    def rows(self) -> int:
        return self.canvas + self.causal


class Layout:
    def __init__(self, size: BatchSize, kinds_of_layer: int) -> None:
        self.size = size
        self._places: dict[str, slice] = {}
        self._floats: set[str] = set()
        pieces = []
        start = 0
        for name, count, padding in _fields(size, kinds_of_layer):
            self._places[name] = slice(start, start + count)
            if isinstance(padding, float):
                self._floats.add(name)
            dtype = np.float32 if name in self._floats else np.int32
            pieces.append(np.full(count + -count % _ALIGNMENT, padding, dtype).view(np.int32))
            start += len(pieces[-1])
        self._places["page_ids"] = slice(start, None)
        self.blank = np.concatenate(pieces)  # a batch of padding alone, without page tables
        self.blank[self._places["is_canvas"]][: size.canvas] = 1

    def arrays(self, words: np.ndarray) -> dict[str, np.ndarray]:
        floats = words.view(np.float32)
        return {name: (floats if name in self._floats else words)[place] for name, place in self._places.items()}

    def tensor(self, words: Tensor, name: str) -> Tensor:
        field = words[self._places[name]]
        return field.view(torch.float32) if name in self._floats else field


def _fields(size: BatchSize, kinds_of_layer: int) -> Iterator[tuple[str, int, int | float]]:
    groups = [
        (_BY_ROW, size.rows),
        (_BY_CAUSAL_ROW, size.causal),
        (_BY_SPAN, size.spans),
        (_BY_CANVAS_ROW, size.canvas),
        (_BY_DRAW, size.causal),
    ]
    for kind in range(kinds_of_layer):
        groups.append(({f"slots.{kind}": -1, f"key_starts.{kind}": 0, f"key_stops.{kind}": 0}, size.rows))
        groups.append(({f"table_offsets.{kind}": 0}, size.spans))
    return ((name, count, padding) for fields, count in groups for name, padding in fields.items())
