"""Run one scheduled pass on the device: pack it, replay a graph or launch the kernels, and hand out the results."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from serve_app.blocks import Sampling
from serve_app.engine.graphs import Graphs, PassOutput, Recorder, graph_sizes
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.model import head, network
from serve_app.engine.model.batch import CanvasState, ForwardBatch
from serve_app.engine.model.drawing import draw_tokens
from serve_app.engine.model.kv_cache import KVCache
from serve_app.engine.model.step import CanvasInput, CanvasOutput, StepInput, StepOutput, TokenInput
from serve_app.engine.model.vision import Vision
from serve_app.engine.model.weights import Weights
from serve_app.engine.options import EngineOptions
from serve_app.engine.packing import BatchSize, Packed, Packer, Span
from serve_app.engine.scheduling.output import ScheduledRequest, SchedulerOutput
from serve_app.engine.scheduling.page_table import CacheGroup, PageTable
from serve_app.engine.scheduling.request import Request


class ModelRunner:
    def __init__(
        self,
        weights: Weights,
        vision: Vision | None,
        backends: Backends,
        cache: KVCache,
        canvas_length: int,
        options: EngineOptions,
    ) -> None:
        self.backends, self.cache = backends, cache
        self.groups = [CacheGroup(size, shape.window) for shape, size in cache.layout.page_sizes.items()]
        self.graphs: Graphs | None = None
        self._weights, self._vision = weights, vision
        self._canvas_length, self._max_batch_size = canvas_length, options.max_batch_size
        self._packer = Packer(weights, canvas_length, options.image_convention)
        self._first_states: dict[int, CanvasState] = {}  # by width

    def run(
        self, scheduled: SchedulerOutput, inputs: Mapping[Request, StepInput]
    ) -> tuple[dict[Request, StepOutput], dict[Request, Tensor]]:
        """The output of each request that predicts, and the encoded rows of each whose prompt is being scored.

        It advances nothing, so it can fail and be tried again.
        """
        self.cache.copy_pages(scheduled.page_copies)
        on_canvas = {
            request: _canvas_span(request, each) for request, each in inputs.items() if isinstance(each, CanvasInput)
        }
        causal = [item for item in scheduled.requests if item.encode]
        output, rows = self._pass([*on_canvas.values(), *(_causal_span(item, inputs) for item in causal)])
        predicting, scored = {}, {}
        for item, own in zip(causal, rows[len(on_canvas) :], strict=True):
            if item.predict and item.request not in on_canvas:
                predicting[item.request] = output.hidden[own.start + item.encode - 1 : own.stop]
            if item.request.wanted_row is not None:
                scored[item.request] = output.hidden[own.start : own.start + item.encode]
        outputs = self._token_outputs(predicting, inputs)
        return outputs | dict(zip(on_canvas, _canvas_outputs(output, rows[: len(on_canvas)]), strict=True)), scored

    def compile_kernels(self, prefill_chunk: int) -> None:
        """Kernels choose their tiles by the number of rows. Meet every choice now, so that no request waits for one."""
        sizes = [BatchSize(0, 4**power, 1) for power in range(6)] + [BatchSize(self._canvas_length, prefill_chunk, 1)]
        for size in sizes:
            self._launch([], self._packer.pack([], size), size)

    def record_graphs(self, record: Recorder) -> None:
        """Raises, and leaves the runner without graphs, unless a replay equals the same kernels launched one by one."""
        width, longest = self._canvas_length, self._weights.context_length + self._canvas_length
        sizes = graph_sizes(width, self._max_batch_size)
        max_page_ids = 2 * self._max_batch_size * sum(group.end_page(longest) + 1 for group in self.groups)
        graphs = Graphs(sizes, self._forward, self._packer, self._blank(sizes[-1].canvas), max_page_ids, record)
        spans = self._trial_spans()
        size = graphs.size_for(spans)
        assert size
        packed = self._packer.pack(spans, size)
        replayed, launched = graphs.replay(size, packed, self._states(spans)), self._launch(spans, packed, size)
        assert replayed.sampled and launched.sampled
        for rows in packed.rows:
            require_agreement(replayed.hidden[rows], launched.hidden[rows], 0.02)
        rows = packed.rows[0]
        require_agreement(replayed.sampled.state.conditioning[rows], launched.sampled.state.conditioning[rows], 0.02)
        self.graphs = graphs

    def _pass(self, spans: Sequence[Span]) -> tuple[PassOutput, list[slice]]:
        size = self._graph_size(spans)
        packed = self._packer.pack(spans, size or BatchSize.of(spans))
        if self.graphs and size:
            return self.graphs.replay(size, packed, self._states(spans)), packed.rows
        return self._launch(spans, packed, BatchSize.of(spans)), packed.rows

    def _token_outputs(
        self, hidden: Mapping[Request, Tensor], inputs: Mapping[Request, StepInput]
    ) -> dict[Request, StepOutput]:
        drawing = {request: (hidden[request], each) for request, each in inputs.items() if isinstance(each, TokenInput)}
        tokens = draw_tokens(head.Head(self._weights), list(drawing.values())) if drawing else []
        drawn = {request: zip(*pairs, strict=True) for request, pairs in zip(drawing, tokens, strict=True)}
        return {request: StepOutput(rows, None, *drawn.get(request, ())) for request, rows in hidden.items()}

    def _graph_size(self, spans: Sequence[Span]) -> BatchSize | None:
        """A chunk of a prompt keeps the device busy for longer than its launches take, and so needs no graph."""
        has_chunk = any(span.images or len(span) > self._canvas_length for span in spans)
        return None if has_chunk or not self.graphs else self.graphs.size_for(spans)

    def _launch(self, spans: Sequence[Span], packed: Packed, size: BatchSize) -> PassOutput:
        images = [
            (rows.start + placed.start - span.start, self._vision.embed(placed.image))
            for span, rows in zip(spans, packed.rows, strict=True)
            for placed in span.images
            if self._vision
        ]
        states = [*self._states(spans), self._blank(size.canvas - BatchSize.of(spans).canvas)]
        state = CanvasState(
            torch.cat([each.kept_tokens for each in states]), torch.cat([each.conditioning for each in states])
        )
        words = torch.from_numpy(packed.words).to(self._weights.device, non_blocking=True)
        return self._forward(self._packer.unpack(words, packed, state, images))

    def _forward(self, batch: ForwardBatch) -> PassOutput:
        hidden, count = network.forward(batch, self._weights, self.cache, self.backends), len(batch.canvases)
        return PassOutput(
            hidden, head.sample(hidden[:count], batch.canvases, self._weights, self.backends) if count else None
        )

    def _states(self, spans: Sequence[Span]) -> list[CanvasState]:
        return [span.canvas.state or self._first_state(len(span)) for span in spans if span.canvas]

    def _first_state(self, width: int) -> CanvasState:
        if not self._first_states:
            self._first_states[self._canvas_length] = self._blank(self._canvas_length)
        if width not in self._first_states:
            whole = self._first_states[self._canvas_length]
            self._first_states[width] = CanvasState(whole.kept_tokens[:width], whole.conditioning[:width])
        return self._first_states[width]

    def _blank(self, rows: int) -> CanvasState:
        embedding = self._weights.embedding
        return CanvasState(
            embedding.new_full((rows,), -1, dtype=torch.int32), embedding.new_zeros(rows, embedding.shape[1])
        )

    def _trial_spans(self) -> list[Span]:
        """A canvas after a few tokens. The cache is still empty, so any pages will do."""
        width, random = self._canvas_length, np.random.default_rng(0)
        prompt, noise = (random.integers(len(self._weights.embedding), size=count) for count in (min(3, width), width))
        pages = iter(range(self.cache.pages))
        tables = [
            PageTable(group, 0, [next(pages) for _ in range(group.end_page(len(prompt) + width))])
            for group in self.groups
        ]
        canvas = CanvasInput(noise, random.random(width), None, 0.8, 0.1, Sampling())
        adapter = next(iter(self._weights.adapters), None)
        return [Span(len(prompt), noise, tables, canvas, adapter=adapter), Span(0, prompt, tables, adapter=adapter)]


def _canvas_span(request: Request, canvas: CanvasInput) -> Span:
    return Span(len(request.tokens), canvas.noise, request.tables, canvas, adapter=request.adapter)


def _causal_span(item: ScheduledRequest, inputs: Mapping[Request, StepInput]) -> Span:
    request, step = item.request, inputs.get(item.request)
    start, end = request.encoded, request.encoded + item.encode
    images = [image for image in request.images if start <= image.start < end]
    tokens = request.tokens[start:end]
    tokens.extend(step.draft[: item.draft] if isinstance(step, TokenInput) else ())
    return Span(start, np.asarray(tokens), request.tables, images=images, adapter=request.adapter)


def _canvas_outputs(output: PassOutput, rows: list[slice]) -> list[StepOutput]:
    if output.sampled is None:
        return []

    def split(tensor: Tensor) -> Sequence[Tensor]:
        edges = [0, *(each.stop for each in rows), len(tensor)]
        return tensor.split([stop - start for start, stop in pairwise(edges)])

    state = output.sampled.state
    pieces = zip(rows, split(output.hidden), split(state.kept_tokens), split(state.conditioning), strict=False)
    summary = output.sampled.summary.cpu().numpy()  # the step's one host sync
    return [
        StepOutput(hidden, CanvasOutput(*summary[:, own], state=CanvasState(kept_tokens, conditioning)))  # type: ignore[misc]
        for own, hidden, kept_tokens, conditioning in pieces
    ]
