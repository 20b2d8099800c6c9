"""Queue one scheduled pass on the device: pack it, and replay a graph or launch the kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from serve_app.engine.buffers import InputBuffers, PassInput
from serve_app.engine.graphs import Graphs, PassOutput, Recorder, graph_sizes
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.causal_sampler import DrawTables, mask_bytes
from serve_app.engine.kernels.self_check import Disagreement, require_agreement
from serve_app.engine.layout import BatchSize, Layout
from serve_app.engine.model import head, network, vocabulary
from serve_app.engine.model.batch import CanvasState
from serve_app.engine.model.kv_cache import KVCache
from serve_app.engine.model.step import StepInput, TokenInput
from serve_app.engine.model.token_counts import TokenCountTable
from serve_app.engine.model.transfer import upload
from serve_app.engine.model.vision import Vision
from serve_app.engine.model.weights import Weights
from serve_app.engine.options import PASS_SPANS, EngineOptions, canvases_in_a_pass, spans_in_a_pass
from serve_app.engine.packing import Packer, Span, image_rows, size_of
from serve_app.engine.results import PassResults
from serve_app.engine.scheduling.output import SchedulerOutput
from serve_app.engine.scheduling.page_table import CacheGroup
from serve_app.engine.scheduling.request import Request
from serve_app.engine.spans import spans_of, trial_passes

_REPLAY_TOLERANCE = 0.02
_WARM_UP_ROWS = (1, 4, 16, 64, 256, 1024)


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
        self.backends = backends
        self.cache = cache
        self.groups = [CacheGroup(size, shape.window) for shape, size in cache.layout.page_sizes.items()]
        self.graphs: Graphs | None = None
        # Whether `launch` returns long before its pass is done, so that there is a point in queueing another.
        self.is_asynchronous = False
        self._weights = weights
        self._vision = vision
        self._canvas_length = canvas_length
        self._max_batch_size = options.max_batch_size
        self._packer = Packer(weights, options.image_convention)
        self._graphs_follow_entropy = options.temperature_schedule == "entropy"
        slots = min(options.max_batch_size, PASS_SPANS) if weights.ranks.is_leader else 0
        self._token_counts = TokenCountTable(slots, weights.vocabulary_size, weights.device)
        self._first_state = CanvasState.blank(canvas_length, weights.embedding, follows_entropy=True)
        self._no_masks = self._blank_masks(1)

    @property
    def has_followers(self) -> bool:
        return self._weights.ranks.count > 1

    def launch(self, scheduled: SchedulerOutput, inputs: Mapping[Request, StepInput]) -> PassResults:
        """It advances nothing, so it can fail and be tried again."""
        if scheduled.page_copies:
            with self._weights.ranks.ordering("copy_pages", scheduled.page_copies):
                self.cache.copy_pages(scheduled.page_copies)
        token_counts = [
            step.token_counts for step in inputs.values() if isinstance(step, TokenInput) and step.token_counts
        ]
        owners, spans = spans_of(scheduled, inputs, self._token_counts.update(token_counts))
        size, graphs = self._graph_for(spans)
        given = self._input_of(spans, size)
        output = self._execute(given, sum(span.draw_count for span in spans), graphs)
        return PassResults(output, list(zip(owners, spans, given.packed.rows, strict=True)))

    def follow(self, words: np.ndarray, size: BatchSize, draw_count: int, follows_entropy: bool, replays: bool) -> None:
        """A follower's part in the pass that the leader is running."""
        given = PassInput(self._packer.received(words, size), follows_entropy=follows_entropy)
        self._execute(given, draw_count, self.graphs if replays else None)

    def compile_kernels(self, prefill_chunk: int) -> None:
        """Kernels choose their tiles by the number of rows. Meet every choice now, so that no request waits for one."""
        sizes = [BatchSize(0, rows, 1) for rows in _WARM_UP_ROWS]
        sizes.append(BatchSize(canvases_in_a_pass(self._max_batch_size) * self._canvas_length, prefill_chunk, 1))
        for size in sizes:
            self._execute(self._input_of([], size), draw_count=1, graphs=None)

    def record_graphs(self, record: Recorder) -> None:
        """Raises, and leaves the runner without graphs, unless a replay equals the same kernels launched one by one."""
        with self._weights.ranks.ordering("record_graphs"):
            graphs = self.unchecked_graphs(record)
        for spans in trial_passes(self._weights, self.groups, self._canvas_length):
            self._check_replay(graphs, spans)
        self.graphs = graphs
        self.is_asynchronous = True

    def unchecked_graphs(self, record: Recorder) -> Graphs:
        width = self._canvas_length
        longest = self._weights.context_length + self._canvas_length
        blanks = [self._packer.pack([], size) for size in graph_sizes(width, self._max_batch_size)]
        max_page_ids = spans_in_a_pass(self._max_batch_size) * sum(group.end_page(longest) + 1 for group in self.groups)
        words = max(len(blank.words) for blank in blanks) + max_page_ids
        buffers = InputBuffers(
            self._weights, width, blanks[-1].layout.size, words, bool(self._vision), self._graphs_follow_entropy
        )
        return Graphs(blanks, buffers, self._blank_masks(width), self._forward, self._draw, record)

    def _graph_for(self, spans: Sequence[Span]) -> tuple[BatchSize, Graphs | None]:
        """The size to pad a pass to, and the graphs if one of them can run it."""
        needed = size_of(spans)
        if self.graphs is None or (_follows_entropy(spans) and not self._graphs_follow_entropy):
            return needed, None
        size = self.graphs.size_for(needed)
        if size is None:
            return needed, None
        return size, self.graphs

    def _input_of(self, spans: Sequence[Span], size: BatchSize) -> PassInput:
        packed = self._packer.pack(spans, size)
        draws = [(span.draw, span.draw_count) for span in spans if span.draw]
        width = self._no_masks.shape[1]
        masks = [step.allowed[:count, :width] for step, count in draws if step.allowed is not None]
        return PassInput(
            packed,
            states=[span.canvas.state or self._first_state[: len(span)] for span in spans if span.canvas],
            carried_tokens=[step.last_token for step, _ in draws if step.last_token is not None],
            images=[
                (image_rows(placed, span, rows), self._vision.embed(placed.image))
                for span, rows in zip(spans, packed.rows, strict=True)
                for placed in span.images
                if self._vision
            ],
            masks=upload(np.concatenate(masks), self._weights.device) if masks else None,
            follows_entropy=_follows_entropy(spans),
        )

    def _execute(self, given: PassInput, draw_count: int, graphs: Graphs | None) -> PassOutput:
        packed = given.packed
        order = packed.words, packed.layout.size, draw_count, given.follows_entropy, graphs is not None
        with self._weights.ranks.ordering("run", *order):
            return self._execute_here(given, draw_count, graphs)

    def _execute_here(self, given: PassInput, draw_count: int, graphs: Graphs | None) -> PassOutput:
        layout = given.packed.layout
        if graphs:
            buffers = graphs.buffers
            output = graphs.replay(given)
        else:
            words = len(given.packed.words)
            buffers = InputBuffers(
                self._weights, self._canvas_length, layout.size, words, bool(given.images), given.follows_entropy
            )
            buffers.fill(given)
            output = self._forward(buffers, layout)
        if output.drawn is not None or not draw_count:
            return output
        masks = self._no_masks if given.masks is None else given.masks
        return replace(output, drawn=self._draw(output.hidden, buffers, layout, draw_count, masks))

    def _forward(self, buffers: InputBuffers, layout: Layout) -> PassOutput:
        batch = buffers.batch(layout)
        hidden = network.forward(batch, self._weights, self.cache, self.backends)
        count = len(batch.canvases)
        if not count:
            return PassOutput(hidden)
        return PassOutput(hidden, head.sample(hidden[:count], batch.canvases, self._weights, self.backends))

    def _draw(self, hidden: Tensor, buffers: InputBuffers, layout: Layout, count: int, masks: Tensor) -> Tensor:
        tables = DrawTables(buffers.field(layout, "token_ids"), masks, self._token_counts.table)
        draws = buffers.draws(layout)[:count]
        return vocabulary.draw(hidden, draws, tables, self._weights, self.backends.causal_sampler)

    def _blank_masks(self, count: int) -> Tensor:
        return upload(np.zeros((count, mask_bytes(self._weights.vocabulary_size)), np.uint8), self._weights.device)

    def _check_replay(self, graphs: Graphs, spans: Sequence[Span]) -> None:
        size = graphs.size_for(size_of(spans))
        assert size
        given = self._input_of(spans, size)
        draw_count = sum(span.draw_count for span in spans)
        replayed = self._execute(given, draw_count, graphs)
        launched = self._execute(given, draw_count, graphs=None)
        for rows in given.packed.rows:
            require_agreement(replayed.hidden[rows], launched.hidden[rows], _REPLAY_TOLERANCE)
        if replayed.sampled and launched.sampled:
            rows = given.packed.rows[0]
            found = replayed.sampled.state.conditioning[rows]
            expected = launched.sampled.state.conditioning[rows]
            require_agreement(found, expected, _REPLAY_TOLERANCE)
        if replayed.drawn is None or launched.drawn is None:
            return
        if (replayed.drawn[0, :draw_count] != launched.drawn[0]).any():
            raise Disagreement("a replay draws other tokens")


def _follows_entropy(spans: Sequence[Span]) -> bool:
    return any(span.canvas.follows_entropy for span in spans if span.canvas)
