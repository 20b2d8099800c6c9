"""Block diffusion: denoise a canvas until it converges, write it as a block, and open the next."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from serve_app.engine.decoding.canvas import Canvas, Noise
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.decoding.decoder import Progress
from serve_app.engine.decoding.widths import CanvasShape, WidthByLoad
from serve_app.engine.decoding.writer import Writer
from serve_app.engine.model.step import CanvasInput, PendingOutput, StepOutput
from serve_app.jobs import CanvasDraft, Job


class DiffusionDecoder:
    def __init__(self, job: Job, config: DenoisingConfig, writer: Writer, vocabulary_size: int) -> None:
        self._job = job
        self._config = config
        self._writer = writer
        self._vocabulary_size = vocabulary_size
        self._shape = CanvasShape(config.canvas_length, config.freezes)
        self._widest = job.first_canvas_length or config.canvas_length
        self._canvas = self._open_canvas()

    def tokens_from(self, start: int) -> list[int]:
        return self._writer.tokens[start:]

    @property
    def next_input(self) -> CanvasInput | None:
        return self._canvas.next_input if self._canvas else None

    def start(self) -> Progress:
        """A grammar's opening tokens may already have reached the limit."""
        if self._writer.finish:
            return Progress(block=self._writer.take_block())
        return Progress()

    def follow(self, policy: WidthByLoad) -> bool:
        if self._canvas is None or self._canvas.steps:
            return False
        shape = policy.shape_for(self._job.sampling)
        if shape is None or shape == self._shape:
            return False
        self._shape = shape
        self._config = replace(self._config, freezes=shape.freezes)
        self._canvas = self._open_canvas()
        return True

    def look_ahead(self, pending: PendingOutput) -> CanvasInput | None:
        if self._canvas is None or pending.state is None or self._canvas.may_end_next:
            return None
        return self._canvas.input_after(pending.state)

    def update(self, output: StepOutput) -> Progress:
        writer = self._writer
        canvas = self._canvas
        writer.block.steps += 1
        if canvas is None:
            return self._write(partial(writer.write_next, output.hidden), None)
        assert output.canvas
        canvas.advance(output.canvas)
        draft = canvas.draft(output.canvas) if self._job.sampling.include_drafts else None
        if not canvas.done:
            return Progress(draft)
        writer.block.converged &= canvas.converged
        return self._write(partial(writer.write, canvas.proposal(), output.hidden), draft)

    def _write(self, write: Callable[[], bool], draft: CanvasDraft | None) -> Progress:
        if self._writer.is_slow:
            return Progress(draft, deferred=lambda: self._go_on(write(), None))
        return self._go_on(write(), draft)

    def _go_on(self, block_is_whole: bool, draft: CanvasDraft | None) -> Progress:
        block = None
        if block_is_whole:
            block = self._writer.take_block()
            self._widest = self._config.canvas_length
        self._canvas = self._open_canvas()
        return Progress(draft, block)

    def _open_canvas(self) -> Canvas | None:
        if self._writer.left_to_right or self._writer.finish:
            return None
        position = len(self._writer.tokens)
        width = min(self._shape.width, self._widest)
        noise = Noise(self._job.sampling.seed or 0, position, width, self._vocabulary_size)
        is_first = position == len(self._job.tokens) - self._job.produced
        seed_canvas = self._job.sampling.seed_canvas if is_first else None
        return Canvas(self._config, self._job.sampling, noise, seed_canvas)
