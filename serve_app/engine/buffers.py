"""A pass's input on the device. The graphs share one set of these buffers, and any other pass makes its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from serve_app.engine.kernels.attention import AttentionMetadata
from serve_app.engine.kernels.causal_sampler import DrawMetadata
from serve_app.engine.kernels.columns import columns_of
from serve_app.engine.kernels.sampler import SamplingMetadata
from serve_app.engine.layout import DRAW_PREFIX, BatchSize, Layout
from serve_app.engine.model.batch import CanvasBatch, CanvasState, ForwardBatch, ImageRows
from serve_app.engine.model.transfer import staged
from serve_app.engine.model.weights import Weights
from serve_app.engine.packing import Packed


@dataclass(frozen=True)
class PassInput:
    """The packed words, and what is on the device already. Each list is in the order of the spans."""

    packed: Packed
    states: Sequence[CanvasState] = ()
    carried_tokens: Sequence[Tensor] = ()  # each [1], drawn by a pass that the host has not read yet
    images: Sequence[tuple[slice, Tensor]] = ()  # rows, and the embeddings that replace their tokens'
    masks: Tensor | None = None
    follows_entropy: bool = False  # whether any canvas does


class InputBuffers:
    def __init__(
        self,
        weights: Weights,
        canvas_length: int,
        size: BatchSize,
        words: int,
        takes_images: bool,
        follows_entropy: bool,
    ) -> None:
        self._weights = weights
        self._canvas_length = canvas_length
        embedding = weights.embedding
        self._words = embedding.new_empty(words, dtype=torch.int32)
        self.state = CanvasState.blank(size.canvas, embedding, follows_entropy)
        self._images: Tensor | None = None
        if takes_images:
            self._images = embedding.new_zeros(size.causal, embedding.shape[1])

    def fill(self, given: PassInput) -> None:
        words = given.packed.words
        layout = given.packed.layout
        self._words[: len(words)].copy_(staged(words, self._words.device), non_blocking=True)
        if given.states:
            self._fill_states(given.states)
        if given.carried_tokens:
            rows = self.field(layout, "carried_rows")[: len(given.carried_tokens)]
            self.field(layout, "token_ids").index_copy_(0, rows.long(), torch.cat(list(given.carried_tokens)))
        for within, embeddings in given.images:
            assert self._images is not None
            self._images[within.start - layout.size.canvas : within.stop - layout.size.canvas] = embeddings

    def _fill_states(self, states: Sequence[CanvasState]) -> None:
        own = self.state[: sum(len(state.kept_tokens) for state in states)]
        torch.cat([state.kept_tokens for state in states], out=own.kept_tokens)
        torch.cat([state.conditioning for state in states], out=own.conditioning)
        if own.cooling is not None:
            torch.cat([_cooling_of(state) for state in states], out=own.cooling)

    def field(self, layout: Layout, name: str) -> Tensor:
        return layout.tensor(self._words, name)

    def draws(self, layout: Layout) -> DrawMetadata:
        return DrawMetadata(**{name: self.field(layout, DRAW_PREFIX + name) for name in columns_of(DrawMetadata)})

    def batch(self, layout: Layout) -> ForwardBatch:
        """Views, which show whichever pass of this size is filled in."""
        field = partial(self.field, layout)
        attention = {
            shape: AttentionMetadata(
                slots=field(f"slots.{kind}"),
                key_starts=field(f"key_starts.{kind}"),
                key_stops=field(f"key_stops.{kind}"),
                span_starts=field("span_starts"),
                span_lengths=field("span_lengths"),
                table_offsets=field(f"table_offsets.{kind}"),
                page_ids=field("page_ids"),
            )
            for kind, shape in enumerate(self._weights.rotaries)
        }
        canvases = CanvasBatch(
            state=self.state[: layout.size.canvas],
            sampling=SamplingMetadata(**{name: field(name) for name in columns_of(SamplingMetadata)}),
            entropy_bounds=field("entropy_bounds"),
            frozen_from=field("frozen_from"),
            follows_entropy=field("follows_entropy"),
            starts=field("canvas_starts"),
            stops=field("canvas_stops"),
            max_width=self._canvas_length,
        )
        images = None
        if self._images is not None and layout.size.causal:
            images = ImageRows(field("is_image"), self._images[: layout.size.causal])
        return ForwardBatch(
            token_ids=field("token_ids"),
            positions=field("positions"),
            is_canvas=field("is_canvas"),
            attention=attention,
            canvases=canvases,
            images=images,
            adapter_slots=field("adapter_slots") if self._weights.adapters.keys else None,
        )


def _cooling_of(state: CanvasState) -> Tensor:
    """A canvas on the linear schedule may have none, and nothing reads what stands in for it."""
    if state.cooling is None:
        return state.kept_tokens.new_empty(len(state.kept_tokens), 2, dtype=torch.float32)
    return state.cooling
