"""Whole steps as CUDA graphs. Each is recorded for a number of rows, and reads all else from its input buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from serve_app.engine.model.batch import CanvasState, ForwardBatch
from serve_app.engine.model.head import SamplerOutput
from serve_app.engine.packing import BatchSize, Packed, Packer, Span

_FEW_TOKENS = (1, 4, 16, 64)  # for causal decoding: a token for each request, and their drafts
_EXACT_CANVASES = 8  # Up to here a canvas of padding would be a large part of a step.


@dataclass(frozen=True)
class PassOutput:
    hidden: Tensor  # [rows, hidden]
    sampled: SamplerOutput | None  # if there were canvases


Step = Callable[[], PassOutput]
Recorder = Callable[[Step], Step]  # Its result replays the step, and returns the same tensors every time.


def cuda_graph_recorder() -> Recorder:
    pool = torch.cuda.graph_pool_handle()  # Outputs are copied before the next replay, so graphs can share memory.
    stream = torch.cuda.Stream()

    def record(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Compiling must be over before recording starts.
        # By default a CUDA call on any other thread, such as a health probe's, would spoil the recording.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            output = step()

        def replay() -> PassOutput:
            graph.replay()
            return output

        return replay

    return record


def graph_sizes(canvas_length: int, max_batch_size: int) -> list[BatchSize]:
    """Smallest first. Each request brings a canvas, the block that it has just finished, or both."""
    canvases = [0, *_ladder(max_batch_size, lambda count: count + max(1, count // _EXACT_CANVASES * 2))]
    blocks = [0, *_ladder(max_batch_size, lambda count: 2 * count)]
    rows = {(each * canvas_length, other * canvas_length) for each in canvases for other in blocks}
    rows = rows - {(0, 0)} | {(0, min(count, canvas_length)) for count in _FEW_TOKENS}
    return [BatchSize(canvas, causal, spans=2 * max_batch_size) for canvas, causal in sorted(rows)]


def _ladder(top: int, next_rung: Callable[[int], int]) -> list[int]:
    rungs = [1]
    while rungs[-1] < top:
        rungs.append(min(next_rung(rungs[-1]), top))
    return rungs


class Graphs:
    def __init__(
        self,
        sizes: Sequence[BatchSize],
        forward: Callable[[ForwardBatch], PassOutput],
        packer: Packer,
        blank: CanvasState,  # as many rows as the largest size has on canvases
        max_page_ids: int,
        record: Recorder,
    ) -> None:
        self.sizes = sizes
        self._forward, self._packer, self._state = forward, packer, blank
        empty = {size: packer.pack([], size) for size in sizes}
        self._words = blank.kept_tokens.new_zeros(max(len(each.words) for each in empty.values()) + max_page_ids)
        self._hidden = blank.conditioning.new_empty(max(size.rows for size in sizes), blank.conditioning.shape[1])
        self._replays: dict[BatchSize, Step] = {}
        for size in sorted(sizes, key=lambda size: size.rows, reverse=True):  # The smaller reuse the largest's memory.
            self._upload(empty[size])
            self._replays[size] = record(partial(self._run, size, empty[size]))

    def size_for(self, spans: Sequence[Span]) -> BatchSize | None:
        needed = BatchSize.of(spans)
        return next(
            (size for size in self.sizes if size.canvas >= needed.canvas and size.causal >= needed.causal), None
        )

    def replay(self, size: BatchSize, packed: Packed, states: Sequence[CanvasState]) -> PassOutput:
        self._upload(packed)
        if states:
            rows = sum(len(state.kept_tokens) for state in states)
            torch.cat([state.kept_tokens for state in states], out=self._state.kept_tokens[:rows])
            torch.cat([state.conditioning for state in states], out=self._state.conditioning[:rows])
        output = self._replays[size]()
        # Decoders keep these, and the next replay would overwrite them.
        if output.sampled is None:
            return PassOutput(output.hidden.clone(), None)
        state = CanvasState(output.sampled.state.kept_tokens.clone(), output.sampled.state.conditioning.clone())
        return PassOutput(output.hidden.clone(), SamplerOutput(output.sampled.summary, state))

    def _upload(self, packed: Packed) -> None:
        self._words[: len(packed.words)].copy_(torch.from_numpy(packed.words), non_blocking=True)

    def _run(self, size: BatchSize, layout: Packed) -> PassOutput:
        """The large outputs go to buffers that all the graphs share. Each would otherwise keep its own for ever."""
        state = CanvasState(self._state.kept_tokens[: size.canvas], self._state.conditioning[: size.canvas])
        output = self._forward(self._packer.unpack(self._words, layout, state))
        hidden, sampled = self._hidden[: size.rows].copy_(output.hidden), output.sampled
        if sampled is None:
            return PassOutput(hidden, None)
        next_state = CanvasState(sampled.state.kept_tokens, state.conditioning.copy_(sampled.state.conditioning))
        return PassOutput(hidden, SamplerOutput(sampled.summary, next_state))
