"""Lay a pass's spans out as rows, on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from serve_app.engine.kernels.causal_sampler import NOISE_PLACES
from serve_app.engine.kernels.columns import Column
from serve_app.engine.layout import ALWAYS_FROZEN, CANVAS_COLUMNS, DRAW_COLUMNS, FROZEN_ONCE_KEPT, BatchSize, Layout
from serve_app.engine.model.step import CanvasInput, TokenInput
from serve_app.engine.model.weights import Weights
from serve_app.engine.scheduling.page_table import PageTable
from serve_app.jobs import PlacedImage, SamplingParams

_INT32_MAX = 2**31 - 1
_NO_WINDOW = 2**30
_CACHED_LAYOUTS = 128


@dataclass(frozen=True)
class Span:
    """Consecutive positions of one request: a canvas, or tokens to encode."""

    start: int
    tokens: np.ndarray
    tables: Sequence[PageTable]  # one for each kind of layer
    canvas: CanvasInput | None = None
    images: Sequence[PlacedImage] = ()
    adapter: str | None = None
    draw: TokenInput | None = None
    draw_count: int = 0  # A token is drawn from each of that many last rows.
    count_slot: int | None = None

    def __len__(self) -> int:
        return len(self.tokens)


Placed = list[tuple[Span, slice]]
Arrays = dict[str, np.ndarray]
SettingFields = list[tuple[str, str, int | float]]  # a field, the setting that fills it, and its value for padding


def _setting_fields(columns: dict[str, Column]) -> SettingFields:
    return [(name, column.setting, column.padding) for name, column in columns.items() if column.setting]


_CANVAS_SETTINGS = _setting_fields(CANVAS_COLUMNS)
_DRAW_SETTINGS = _setting_fields(DRAW_COLUMNS)


def size_of(spans: Sequence[Span]) -> BatchSize:
    canvas = sum(len(span) for span in spans if span.canvas)
    return BatchSize(canvas, sum(map(len, spans)) - canvas, len(spans))


@dataclass(frozen=True)
class Packed:
    words: np.ndarray
    layout: Layout
    rows: list[slice]  # of each span


class Packer:
    def __init__(self, weights: Weights, image_convention: str) -> None:
        self._shapes = list(weights.rotaries)
        self._adapters = weights.adapters
        self._images_see_ahead = [
            weights.bidirectional_images and (image_convention == "transformers" or shape.window is not None)
            for shape in self._shapes
        ]
        self._images_pass_the_window = image_convention == "transformers"
        self._layout_of = lru_cache(_CACHED_LAYOUTS)(partial(Layout, kinds_of_layer=len(self._shapes)))

    def pack(self, spans: Sequence[Span], size: BatchSize) -> Packed:
        layout = self._layout_of(size)
        page_count = sum(len(table.pages) for span in spans for table in span.tables)
        words = np.concatenate([layout.blank, np.zeros(max(page_count, 1), np.int32)])
        fields = layout.arrays(words)
        placed = list(zip(spans, _rows_of(spans, size), strict=True))
        self._pack_rows(fields, placed, size)
        self._pack_pages(fields, placed)
        for kind in range(len(self._shapes)):
            self._pack_key_ranges(fields, placed, kind)
        _pack_canvases(fields, placed)
        _pack_draws(fields, placed)
        return Packed(words, layout, [rows for _, rows in placed])

    def received(self, words: np.ndarray, size: BatchSize) -> Packed:
        """What the leader has packed."""
        return Packed(words, self._layout_of(size), rows=[])

    def _pack_rows(self, fields: Arrays, placed: Placed, size: BatchSize) -> None:
        for index, (span, rows) in enumerate(placed):
            fields["token_ids"][rows] = span.tokens
            fields["positions"][rows] = np.arange(span.start, span.start + len(span))
            fields["span_starts"][index] = rows.start
            fields["span_lengths"][index] = len(span)
            if span.adapter is not None:
                fields["adapter_slots"][rows] = self._adapters.slot(span.adapter, span.canvas is not None)
            for image in span.images:
                within = image_rows(image, span, rows)
                fields["is_image"][within.start - size.canvas : within.stop - size.canvas] = 1

    def _pack_pages(self, fields: Arrays, placed: Placed) -> None:
        page_ids = fields["page_ids"]
        used = 0
        for index, (span, rows) in enumerate(placed):
            for kind, table in enumerate(span.tables):
                page_ids[used : used + len(table.pages)] = table.pages
                offset = used - table.first
                fields[f"table_offsets.{kind}"][index] = offset
                pages, within_page = np.divmod(fields["positions"][rows], table.group.page_size)
                fields[f"slots.{kind}"][rows] = page_ids[pages + offset] * table.group.page_size + within_page
                used += len(table.pages)

    def _pack_key_ranges(self, fields: Arrays, placed: Placed, kind: int) -> None:
        """A causal row sees up to itself. A canvas's rows, and in some layers an image's, also see each other."""
        window = self._shapes[kind].window or _NO_WINDOW
        positions = fields["positions"]
        starts = positions - window + 1
        stops = positions + 1
        for span, rows in placed:
            if span.canvas:  # All its rows have the window of its first.
                starts[rows] = span.start - window + 1
                stops[rows] = span.start + len(span)
            if not self._images_see_ahead[kind]:
                continue
            for image in span.images:
                within = image_rows(image, span, rows)
                if self._images_pass_the_window:
                    starts[within] = starts[within].clip(max=image.start)
                    stops[within] = image.end
                else:
                    stops[within] = (positions[within] + window).clip(max=image.end)
        fields[f"key_starts.{kind}"][:] = np.maximum(starts, 0)
        fields[f"key_stops.{kind}"][:] = stops


def image_rows(image: PlacedImage, span: Span, rows: slice) -> slice:
    return slice(rows.start + image.start - span.start, rows.start + image.end - span.start)


def _rows_of(spans: Sequence[Span], size: BatchSize) -> list[slice]:
    """Canvases come first, then their padding, then the causal spans."""
    next_canvas_row = 0
    next_causal_row = size.canvas
    rows = []
    for span in spans:
        if span.canvas:
            start = next_canvas_row
            next_canvas_row += len(span)
        else:
            start = next_causal_row
            next_causal_row += len(span)
        rows.append(slice(start, start + len(span)))
    return rows


def _pack_canvases(fields: Arrays, placed: Placed) -> None:
    for span, rows in placed:
        canvas = span.canvas
        if not canvas:
            continue
        _pack_settings(fields, _CANVAS_SETTINGS, rows, canvas.sampling)
        fields["scheduled_temperatures"][rows] = canvas.temperature
        fields["uniforms"][rows] = canvas.uniforms
        fields["entropy_bounds"][rows] = canvas.entropy_bound
        fields["canvas_starts"][rows] = rows.start
        fields["canvas_stops"][rows] = rows.stop
        if canvas.follows_entropy:
            fields["follows_entropy"][rows] = 1
        if canvas.freezes:
            fields["frozen_from"][rows] = FROZEN_ONCE_KEPT
            fields["frozen_from"][rows][list(canvas.pinned)] = ALWAYS_FROZEN


def _pack_settings(fields: Arrays, wanted: SettingFields, rows: slice, sampling: SamplingParams) -> None:
    for name, setting, padding in wanted:
        value = getattr(sampling, setting)
        if value == padding:  # The rows hold it already, and most settings are off.
            continue
        if isinstance(padding, int):
            value = min(value, _INT32_MAX)
        fields[name][rows] = value


def _pack_draws(fields: Arrays, placed: Placed) -> None:
    """Draws, masks and carried tokens are each in the order of the spans."""
    drawn = masked = carried = 0
    for span, rows in placed:
        step = span.draw
        if not step:
            continue
        count = span.draw_count
        own = slice(drawn, drawn + count)
        indices = np.arange(count)
        drawn += count
        fields["draw.rows"][own] = rows.stop - count + indices
        fields["draw.noise_places"][own] = step.uniforms[:count] * NOISE_PLACES
        _pack_settings(fields, _DRAW_SETTINGS, own, step.sampling)
        if step.allowed is not None:
            fields["draw.mask_indices"][own] = masked + indices
            masked += count
        if span.count_slot is not None:
            fields["draw.count_slots"][own] = span.count_slot
            unseen_by_the_host = int(step.last_token is not None)
            fields["draw.uncounted"][own] = indices + unseen_by_the_host
        if step.last_token is not None:
            fields["carried_rows"][carried] = rows.stop - count
            carried += 1
