"""Lay a pass's spans out as rows, in one array of 32-bit words, so that a single copy takes it all to the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serve_app.blocks import PlacedImage
from serve_app.engine.kernels.attention import AttentionMetadata
from serve_app.engine.kernels.sampler import SamplingMetadata
from serve_app.engine.model.batch import CanvasBatch, CanvasState, ForwardBatch
from serve_app.engine.model.linear import adapter_slot
from serve_app.engine.model.step import CanvasInput
from serve_app.engine.model.weights import Weights
from serve_app.engine.scheduling.page_table import PageTable

_ALIGNMENT = 4  # words. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_INT32_MAX = 2**31 - 1
_NO_WINDOW = 2**30


@dataclass(frozen=True)
class Span:
    """Consecutive positions of one request: a canvas, or tokens to encode."""

    start: int
    tokens: np.ndarray
    tables: Sequence[PageTable]  # one for each kind of layer
    canvas: CanvasInput | None = None
    images: Sequence[PlacedImage] = ()
    adapter: str | None = None

    def __len__(self) -> int:
        return len(self.tokens)


class BatchSize(NamedTuple):
    """Rows on canvases, causal rows and spans, padding included."""

    canvas: int
    causal: int
    spans: int

    @property
    def rows(self) -> int:
        return self.canvas + self.causal

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "BatchSize":
        canvas = sum(len(span) for span in spans if span.canvas)
        return cls(canvas, sum(map(len, spans)) - canvas, len(spans))


@dataclass(frozen=True)
class Packed:
    words: np.ndarray
    # Where each field lies depends only on the batch's size. The page tables, whose length varies, come last.
    fields: dict[str, tuple[slice, bool]]  # its words, and whether they are floats
    rows: list[slice]  # of each span


class Packer:
    def __init__(self, weights: Weights, canvas_length: int, image_convention: str) -> None:
        self._shapes, self._adapters, self._canvas_length = list(weights.rotaries), weights.adapters, canvas_length
        self._images_see_ahead = [
            weights.bidirectional_images and (image_convention == "transformers" or shape.window is not None)
            for shape in self._shapes
        ]
        self._images_pass_the_window = image_convention == "transformers"

    def pack(self, spans: Sequence[Span], size: BatchSize) -> Packed:
        placed = list(zip(spans, _rows_of(spans, size), strict=True))
        arrays = self._row_fields(placed, size) | self._adapter_fields(placed, size) | _canvas_fields(placed, size)
        arrays |= self._attention_fields(placed, size, arrays["positions"])
        starts = list(accumulate((-(-len(each) // _ALIGNMENT) * _ALIGNMENT for each in arrays.values()), initial=0))
        words, fields = np.zeros(starts[-1], np.int32), {}
        for start, (name, array) in zip(starts, arrays.items(), strict=False):
            is_float = array.dtype == np.float32
            fields[name] = slice(start, start + len(array)), is_float
            words[fields[name][0]] = array.view(np.int32) if is_float else array
        return Packed(words, fields, [rows for _, rows in placed])

    def unpack(
        self, words: Tensor, packed: Packed, state: CanvasState, images: Sequence[tuple[int, Tensor]] = ()
    ) -> ForwardBatch:
        """Views of `words`, which hold `packed` or any other batch of its size."""
        fields = {
            name: words[place].view(torch.float32) if is_float else words[place]
            for name, (place, is_float) in packed.fields.items()
        }
        page_ids = words[packed.fields["page_ids"][0].start :]
        attention = {
            shape: AttentionMetadata(
                *(fields[f"slots.{index}"], fields[f"key_starts.{index}"], fields[f"key_stops.{index}"]),
                *(fields["span_starts"], fields["span_lengths"], fields[f"table_offsets.{index}"], page_ids),
            )
            for index, shape in enumerate(self._shapes)
        }
        sampling = SamplingMetadata(**{name: fields[name] for name in SamplingMetadata.__dataclass_fields__})
        bounds = fields["entropy_bounds"], fields["canvas_starts"], fields["canvas_stops"]
        canvases = CanvasBatch(state, sampling, *bounds, self._canvas_length)
        rows = fields["token_ids"], fields["positions"], fields["is_canvas"]
        return ForwardBatch(*rows, attention, canvases, images, fields.get("adapter_slots"))

    def _row_fields(self, placed: list[tuple[Span, slice]], size: BatchSize) -> dict[str, np.ndarray]:
        token_ids, positions = np.zeros(size.rows, np.int32), np.full(size.rows, -1, np.int32)
        span_starts, span_lengths = np.zeros((2, size.spans), np.int32)
        for index, (span, rows) in enumerate(placed):
            token_ids[rows], positions[rows] = span.tokens, np.arange(span.start, span.start + len(span))
            span_starts[index], span_lengths[index] = rows.start, len(span)
        return {
            "token_ids": token_ids,
            "positions": positions,
            "is_canvas": np.arange(size.rows) < size.canvas,
            "span_starts": span_starts,
            "span_lengths": span_lengths,
        }

    def _adapter_fields(self, placed: list[tuple[Span, slice]], size: BatchSize) -> dict[str, np.ndarray]:
        if not self._adapters:
            return {}
        slots = np.zeros(size.rows, np.int32)
        for span, rows in placed:
            if span.adapter is not None:
                slots[rows] = adapter_slot(self._adapters.index(span.adapter), span.canvas is not None)
        return {"adapter_slots": slots}

    def _key_ranges(
        self, index: int, placed: list[tuple[Span, slice]], positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A causal row sees up to itself. A canvas's rows, and in some layers an image's, also see each other."""
        window = self._shapes[index].window or _NO_WINDOW
        starts, stops = positions - window + 1, positions + 1
        for span, rows in placed:
            if span.canvas:  # All its rows have the window of its first.
                starts[rows], stops[rows] = span.start - window + 1, span.start + len(span)
            for image in span.images if self._images_see_ahead[index] else ():
                within = slice(rows.start + image.start - span.start, rows.start + image.end - span.start)
                if self._images_pass_the_window:
                    starts[within], stops[within] = starts[within].clip(max=image.start), image.end
                else:
                    stops[within] = (positions[within] + window).clip(max=image.end)
        return starts.clip(min=0), stops

    def _attention_fields(
        self, placed: list[tuple[Span, slice]], size: BatchSize, positions: np.ndarray
    ) -> dict[str, np.ndarray]:
        fields: dict[str, np.ndarray] = {}
        page_ids: list[np.ndarray] = []
        for index in range(len(self._shapes)):
            fields[f"key_starts.{index}"], fields[f"key_stops.{index}"] = self._key_ranges(index, placed, positions)
            slots, offsets = np.full_like(positions, -1), np.zeros(size.spans, np.int32)
            for number, (span, rows) in enumerate(placed):
                table, page_size = span.tables[index], span.tables[index].group.page_size
                offsets[number] = sum(map(len, page_ids)) - table.first
                page_ids.append(np.array(table.pages, np.int32))
                pages, within_page = np.divmod(positions[rows], page_size)
                slots[rows] = page_ids[-1][pages - table.first] * page_size + within_page
            fields |= {f"slots.{index}": slots, f"table_offsets.{index}": offsets}
        return fields | {"page_ids": np.concatenate(page_ids or [np.zeros(1, np.int32)])}


def _rows_of(spans: Sequence[Span], size: BatchSize) -> list[slice]:
    """Canvases come first, then their padding, then the causal spans."""
    next_row, rows = {True: 0, False: size.canvas}, []
    for span in spans:
        start = next_row[bool(span.canvas)]
        next_row[bool(span.canvas)] += len(span)
        rows.append(slice(start, start + len(span)))
    return rows


def _canvas_fields(placed: list[tuple[Span, slice]], size: BatchSize) -> dict[str, np.ndarray]:
    """The defaults make a row of padding cheap: it takes its best token."""
    scheduled, top_p = np.ones((2, size.canvas), np.float32)
    uniforms, temperatures, bounds = np.zeros((3, size.canvas), np.float32)
    top_k, starts, stops = np.zeros((3, size.canvas), np.int32)
    for span, rows in placed:
        if canvas := span.canvas:
            sampling = canvas.sampling
            scheduled[rows], uniforms[rows], bounds[rows] = canvas.temperature, canvas.uniforms, canvas.entropy_bound
            temperatures[rows], top_p[rows] = sampling.temperature, sampling.top_p
            top_k[rows], starts[rows], stops[rows] = min(sampling.top_k, _INT32_MAX), rows.start, rows.stop
    return {
        "scheduled_temperatures": scheduled,
        "uniforms": uniforms,
        "temperatures": temperatures,
        "top_k": top_k,
        "top_p": top_p,
        "entropy_bounds": bounds,
        "canvas_starts": starts,
        "canvas_stops": stops,
    }
