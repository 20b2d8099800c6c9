"""Block diffusion: denoise a canvas until it converges, write it as a block, and open the next."""

import secrets

from serve_app.blocks import Draft, Job
from serve_app.engine.decoding.canvas import Canvas, DenoisingConfig, Noise
from serve_app.engine.decoding.decoder import Prediction
from serve_app.engine.decoding.writer import Writer


class DiffusionDecoder:
    def __init__(self, job: Job, config: DenoisingConfig, writer: Writer, vocabulary_size: int) -> None:
        self.writer = writer
        self.canvas: Canvas | None = None
        self._config, self._vocabulary_size, self._drafts = config, vocabulary_size, job.drafts
        self._seed = secrets.randbits(63) if job.sampling.seed is None else job.sampling.seed
        self._width = job.first_canvas_length or config.canvas_length

    def next_canvas(self) -> Canvas | None:
        if self.canvas is None and not self.writer.left_to_right:
            noise = Noise(self._seed, len(self.writer.tokens), self._width, self._vocabulary_size)
            self.canvas = Canvas(self._config, noise)
        return self.canvas

    def update(self, prediction: Prediction) -> tuple[Draft | None, bool]:
        self.writer.block.steps += 1
        canvas, draft = self.canvas, None
        if canvas and prediction.sampled:
            canvas.advance(prediction.sampled.summary, prediction.sampled.conditioning)
            draft = canvas.draft() if self._drafts else None
            if not canvas.done:
                return draft, False
            self.canvas = None
            self.writer.block.converged &= canvas.converged
            whole = self.writer.write(canvas.best, prediction.hidden)
        else:
            whole = self.writer.write_next(prediction.hidden)
        if whole:
            self._width = self._config.canvas_length
        return draft, whole
