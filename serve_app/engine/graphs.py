"""Whole steps as CUDA graphs. Each is recorded for a number of rows, and reads all else from its input buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from serve_app.engine.buffers import InputBuffers, PassInput
from serve_app.engine.layout import BatchSize, Layout
from serve_app.engine.model.head import SamplerOutput
from serve_app.engine.options import canvases_in_a_pass, spans_in_a_pass
from serve_app.engine.packing import Packed

_FEW_TOKENS = (1, 4, 16, 64)  # for causal decoding: a token for each request, and their drafts


@dataclass(frozen=True)
class PassOutput:
    hidden: Tensor  # [rows, hidden]
    sampled: SamplerOutput | None = None  # if there were canvases
    drawn: Tensor | None = None  # [2, draws], as `CausalSampler.draw` gives it


Step = Callable[[], PassOutput]
Recorder = Callable[[Step], Step]  # Its result replays the step, and returns the same tensors every time.
Output = TypeVar("Output")


def cuda_graph_recorder() -> Recorder:
    pool = torch.cuda.graph_pool_handle()  # Outputs are copied before the next replay, so graphs can share memory.
    return partial(record_graph, stream=torch.cuda.Stream(), pool=pool)


def record_graph(work: Callable[[], Output], stream: torch.cuda.Stream, pool: Any = None) -> Callable[[], Output]:
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # Compiling must be over before recording starts.
    # By default a CUDA call on any other thread, such as a health probe's, would spoil the recording.
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        output = work()

    def replay() -> Output:
        graph.replay()
        return output

    return replay


def graph_sizes(canvas_length: int, max_batch_size: int) -> list[BatchSize]:
    """Smallest first. A canvas of padding would be a large part of a step, so each number of them has its graphs."""
    most = canvases_in_a_pass(max_batch_size)
    canvases = range(most + 1)
    blocks = {0, most, *(2**power for power in range(most.bit_length()))}
    rows = {(each * canvas_length, other * canvas_length) for each in canvases for other in blocks}
    rows.remove((0, 0))
    rows |= {(0, min(count, canvas_length)) for count in _FEW_TOKENS}
    return [BatchSize(canvas, causal, spans_in_a_pass(max_batch_size)) for canvas, causal in sorted(rows)]


class Graphs:
    def __init__(
        self,
        blanks: Sequence[Packed],  # a batch of padding for each size
        buffers: InputBuffers,
        masks: Tensor,  # as many as a graph may have draws
        forward: Callable[[InputBuffers, Layout], PassOutput],
        draw: Callable[[Tensor, InputBuffers, Layout, int, Tensor], Tensor],
        record: Recorder,
    ) -> None:
        self.sizes = [blank.layout.size for blank in blanks]
        self.buffers = buffers
        self._masks = masks
        self._forward = forward
        self._draw = draw
        like = buffers.state.conditioning
        self._hidden = like.new_empty(max(size.rows for size in self.sizes), like.shape[1])
        self._replays: dict[BatchSize, Step] = {}
        # The smaller reuse the largest's memory.
        for blank in sorted(blanks, key=lambda blank: blank.layout.size.rows, reverse=True):
            buffers.fill(PassInput(blank))
            self._replays[blank.layout.size] = record(partial(self._run, blank.layout))

    def size_for(self, needed: BatchSize) -> BatchSize | None:
        fitting = (size for size in self.sizes if size.canvas >= needed.canvas and size.causal >= needed.causal)
        return next(fitting, None)

    def replay(self, given: PassInput) -> PassOutput:
        """The summary and the drawn tokens last only until the next replay."""
        size = given.packed.layout.size
        self.buffers.fill(given)
        if given.masks is not None and self._has_draw(size):
            self._masks[: len(given.masks)] = given.masks
        output = self._replays[size]()
        sampled = output.sampled
        if sampled:
            sampled = replace(sampled, state=sampled.state.clone())
        return PassOutput(output.hidden.clone(), sampled, output.drawn)

    def _has_draw(self, size: BatchSize) -> bool:
        """A graph must draw from every causal row. In a larger pass most are blocks and prompts, which need none."""
        return not size.canvas and size.causal <= len(self._masks)

    def _run(self, layout: Layout) -> PassOutput:
        """The large outputs go to buffers that all the graphs share. Each would otherwise keep its own for ever."""
        size = layout.size
        output = self._forward(self.buffers, layout)
        hidden = self._hidden[: size.rows].copy_(output.hidden)
        if self._has_draw(size):
            return PassOutput(hidden, drawn=self._draw(hidden, self.buffers, layout, size.causal, self._masks))
        if output.sampled is None:
            return PassOutput(hidden)
        state = output.sampled.state
        conditioning = self.buffers.state.conditioning[: size.canvas].copy_(state.conditioning)
        return PassOutput(hidden, SamplerOutput(output.sampled.summary, replace(state, conditioning=conditioning)))
