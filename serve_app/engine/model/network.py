"""One forward pass over any mix of requests: prompt chunks, finished blocks and canvases, packed into rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from serve_app.engine.kernels import attention
from serve_app.engine.kernels.attention import AttentionMetadata
from serve_app.engine.model import layers
from serve_app.engine.model.kv_cache import KVCache, Snapshot
from serve_app.engine.model.stack import Attend, ForwardBatch
from serve_app.engine.model.weights import AttentionShape, Weights


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one request."""

    cache: KVCache
    start: int
    tokens: Tensor  # on the CPU

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.tokens))


@dataclass(frozen=True)
class EncodedSpan(Span):
    """Read causally, and kept in the cache."""

    images: Sequence[tuple[range, Tensor]] = ()  # positions, and the embeddings that replace their tokens'
    snapshot: Snapshot | None = None  # to fill with the state at the span's end


@dataclass(frozen=True)
class CanvasSpan(Span):
    """Read both ways, and not kept."""

    conditioning: Tensor | None = None


@dataclass(frozen=True)
class Network:
    weights: Weights
    stack: Callable[[ForwardBatch, Attend], Tensor]
    attention: Callable[[Tensor, Tensor, Tensor, AttentionMetadata | None, Tensor], None] = attention.attend_reference

    def forward(self, spans: Sequence[Span]) -> Sequence[Tensor]:
        """Each span's final hidden states. A span sees the encoded spans of its request that come before it."""
        lengths = [len(span.tokens) for span in spans]
        places = [slice(end - length, end) for end, length in zip(accumulate(lengths), lengths, strict=True)]
        sights = [self._metadata(span) for span in spans]

        def attend(index: int, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
            for span, rows, sight in zip(spans, places, sights, strict=True):
                write = span.cache.extend if sight else span.cache.beside
                seen = write(index, span.start, keys[rows], values[rows])
                self.attention(queries[rows], seen[0], seen[1], sight.get(self.weights.layers[index].shape), out[rows])
                if isinstance(span, EncodedSpan) and span.snapshot:
                    span.cache.save(index, span.snapshot)

        hidden = self.stack(self._pack(spans), attend)
        return layers.rms_norm(hidden, self.weights.final_norm, self.weights.eps).split(lengths)

    def _pack(self, spans: Sequence[Span]) -> ForwardBatch:
        weights = self.weights
        positions = torch.cat([torch.arange(span.start, span.positions.stop) for span in spans])
        positions = positions.to(weights.device, non_blocking=True)
        on_canvas = torch.cat([torch.full((len(span.tokens), 1), isinstance(span, CanvasSpan)) for span in spans])
        return ForwardBatch(
            torch.cat([self._embed(span) for span in spans]),
            on_canvas.to(weights.device, non_blocking=True),
            {shape: layers.rotation(positions, rotary, weights.dtype) for shape, rotary in weights.rotaries.items()},
        )

    def _embed(self, span: Span) -> Tensor:
        weights = self.weights
        rows = weights.embedding[span.tokens.to(weights.device, non_blocking=True)] * weights.embedding_scale
        if isinstance(span, CanvasSpan):
            if span.conditioning is not None:  # At a first step it is zero, and the module has no biases.
                rows += layers.mlp(span.conditioning, weights.conditioning, weights.eps)
            return layers.rms_norm(rows, None, weights.eps)
        for positions, embeddings in span.images if isinstance(span, EncodedSpan) else ():
            rows[positions.start - span.start : positions.stop - span.start] = embeddings
        return rows

    def _metadata(self, span: Span) -> dict[AttentionShape, AttentionMetadata]:
        """None for a canvas, which sees all that each layer holds."""
        if not isinstance(span, EncodedSpan):
            return {}
        weights = self.weights
        two_way = [positions for positions, _ in span.images if weights.images_see_both_ways]
        return {
            shape: AttentionMetadata.of(span.positions, shape.window, two_way, weights.device)
            for shape in weights.rotaries
        }
