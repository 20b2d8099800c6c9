"""Where each field of a pass lies in one array of 32-bit words, so that a single copy takes them all to the device.

A field's place depends only on the batch's size, which lets a graph read it. The page tables, whose length varies,
come last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.kernels.causal_sampler import DrawMetadata
from serve_app.engine.kernels.columns import Column, columns_of
from serve_app.engine.kernels.sampler import SamplingMetadata

_ALIGNMENT = 4  # words. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
DRAW_PREFIX = "draw."  # The two samplers' records have some names in common.
CANVAS_COLUMNS: dict[str, Column] = columns_of(SamplingMetadata)
DRAW_COLUMNS = {DRAW_PREFIX + name: column for name, column in columns_of(DrawMetadata).items()}

# A position that keeps no token has -1. So one comparison with these tells whether it is frozen.
ALWAYS_FROZEN = -1
FROZEN_ONCE_KEPT = 0
NEVER_FROZEN = 2**31 - 1

# Each field with its value for padding, whose type is the field's.
Fields = dict[str, int | float]
_BY_ROW: Fields = {"token_ids": 0, "positions": -1, "is_canvas": 0, "adapter_slots": 0}
_BY_CAUSAL_ROW: Fields = {"is_image": 0}
_BY_SPAN: Fields = {"span_starts": 0, "span_lengths": 0, "carried_rows": 0}
_BY_CANVAS_ROW: Fields = {
    **{name: column.padding for name, column in CANVAS_COLUMNS.items()},
    "entropy_bounds": 0.0,
    "frozen_from": NEVER_FROZEN,
    "follows_entropy": 0,
    "canvas_starts": 0,
    "canvas_stops": 0,
}
_BY_DRAW: Fields = {name: column.padding for name, column in DRAW_COLUMNS.items()}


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
            aligned_count = count + -count % _ALIGNMENT
            if isinstance(padding, float):
                self._floats.add(name)
                pieces.append(np.full(aligned_count, padding, np.float32).view(np.int32))
            else:
                pieces.append(np.full(aligned_count, padding, np.int32))
            start += aligned_count
        self._places["page_ids"] = slice(start, None)
        self.blank = np.concatenate(pieces)  # a batch of padding alone, without page tables
        self.blank[self._places["is_canvas"]][: size.canvas] = 1

    def arrays(self, words: np.ndarray) -> dict[str, np.ndarray]:
        floats = words.view(np.float32)
        arrays = {}
        for name, place in self._places.items():
            source = floats if name in self._floats else words
            arrays[name] = source[place]
        return arrays

    def tensor(self, words: Tensor, name: str) -> Tensor:
        field = words[self._places[name]]
        if name in self._floats:
            return field.view(torch.float32)
        return field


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
    for fields, count in groups:
        for name, padding in fields.items():
            yield name, count, padding
