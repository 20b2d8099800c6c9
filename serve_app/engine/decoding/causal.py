"""Causal decoding: the encoder's own next token, and as much of a draft as the model would have written anyway.

Each position is drawn with its own random number, and a draft is kept only as far as it equals the draws. So a draft
changes how many passes a reply takes, and never the reply.
"""

from dataclasses import replace
from functools import partial
from hashlib import sha256

import numpy as np

from serve_app.engine.decoding.canvas import SURE, Canvas, Noise
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.decoding.costs import Costs
from serve_app.engine.decoding.decoder import Progress
from serve_app.engine.decoding.drafter import Drafter
from serve_app.engine.decoding.matching import agreement
from serve_app.engine.decoding.widths import WidthByLoad
from serve_app.engine.decoding.writer import Writer
from serve_app.engine.model.step import CanvasOutput, PendingOutput, StepInput, StepOutput, TokenInput
from serve_app.engine.model.token_counts import TokenCounts
from serve_app.errors import NanLogits
from serve_app.jobs import DraftCheck, DraftCounts, DraftSource, Job, SamplingParams, SeedCanvas

_CANVAS_STEPS = 4  # Structured text is reported to converge in about so many, and prose makes a poor draft.
_WORTH_DRAFTING = 0.5  # a canvas token's probability
_ANY_TOKEN = 0  # Without a grammar, a mask depends only on the position.


class CausalDecoder:
    def __init__(self, job: Job, config: DenoisingConfig, writer: Writer, vocabulary_size: int, costs: Costs) -> None:
        self._job = job
        self._config = config
        self._writer = writer
        self._vocabulary_size = vocabulary_size
        self._drafter = Drafter(job, writer.tokens, costs)
        self._token_counts = TokenCounts.of(job, writer.tokens)
        self._ahead: TokenInput | None = None
        self._canvas: Canvas | None = None
        self._source: DraftSource | None = None
        self._counts, self._checks = DraftCounts(), tuple[DraftCheck, ...]()  # of the passes since the last block
        self._step = self._next_step()

    def tokens_from(self, start: int) -> list[int]:
        """A canvas holds the last token itself, so that the pass that checks the draft still has it to encode."""
        return self._writer.tokens[start:-1] if self._canvas else self._writer.tokens[start:]

    @property
    def next_input(self) -> StepInput:
        return self._canvas.next_input if self._canvas else self._step

    def start(self) -> Progress:
        """A grammar's opening tokens may already have reached the limit."""
        if self._writer.finish:
            return Progress(block=self._writer.take_block(causal=True))
        return Progress()

    def follow(self, policy: WidthByLoad) -> bool:
        return False

    def look_ahead(self, pending: PendingOutput) -> TokenInput | None:
        """Only from one token to the next. A draft or a canvas starts from tokens that the host must know."""
        writer = self._writer
        drafter = self._drafter
        if pending.token is None or writer.is_slow or writer.room < 2:
            return None
        if (self._step and self._step.draft) or drafter.best or drafter.wants_canvas(writer.room):
            return None
        masks = writer.masks_along([_ANY_TOKEN], self._vocabulary_size)
        allowed = None if masks is None else masks[1:]
        uniforms = _uniforms(self._job.sampling.seed or 0, len(writer.tokens) + 1, 1)
        self._ahead = TokenInput([], uniforms, self._job.sampling, self._token_counts, allowed, pending.token)
        return self._ahead

    def update(self, output: StepOutput) -> Progress:
        if not self._writer.room:  # The job was only to encode its prompt.
            self._writer.finish = "length"
            return self.start()
        self._writer.block.steps += 1
        work = partial(self._write, output)
        if output.canvas:
            work = partial(self._denoise, output.canvas)
        if self._writer.is_slow:
            return Progress(deferred=work)
        return work()

    def _write(self, output: StepOutput) -> Progress:
        assert self._step
        drawn = list(output.drawn)
        source = self._source
        draft = self._step.draft[: len(drawn) - 1]
        writer = self._writer
        before = len(self._writer.tokens)
        kept = agreement(draft, drawn)
        if writer.matcher:
            kept = next((at for at in range(kept) if writer.may_be_early_stop(output.unmasked[at])), kept)
        if drawn[kept] < 0:
            raise NanLogits
        writer.write_drawn(drawn[: kept + 1], output.hidden, output.unmasked[kept])
        written = writer.tokens[before:]
        counts = DraftCounts(len(draft), kept, self._drafter.follow(written, source, len(draft)))
        if self._job.sampling.include_drafts:
            self._checks += (DraftCheck(source if draft else None, draft, kept, written[kept]),)
        if output.is_followed and not writer.finish:
            self._step = self._ahead
            self._source = None
        elif not writer.finish and self._drafter.wants_canvas(writer.room):
            self._canvas = self._open_canvas()
        else:
            self._step = self._next_step()
        self._counts += counts
        if writer.block.early_stops and not writer.finish:  # A job that took over would not know how many there were.
            return Progress(kept=kept)
        block = writer.take_block(causal=True, draft_counts=self._counts, checks=self._checks)
        self._counts = DraftCounts()
        self._checks = ()
        return Progress(block=block, kept=kept)

    def _next_step(self) -> TokenInput | None:
        writer = self._writer
        if writer.finish or not writer.room:
            return None
        best = self._drafter.best
        self._source = None
        draft: list[int] = []
        if best and not writer.block.early_stops:  # After an early stop, a draft would pass for the model's own will.
            self._source = best.source
            length = min(best.length, writer.room - 1)
            draft = self._before_stop(best.tokens[:length].tolist())
        allowed = writer.masks_along(draft, self._vocabulary_size)
        if allowed is not None:
            draft = draft[: len(allowed) - 1]
        uniforms = _uniforms(self._job.sampling.seed or 0, len(writer.tokens), len(draft) + 1)
        return TokenInput(draft, uniforms, self._job.sampling, self._token_counts, allowed)

    def _open_canvas(self) -> Canvas:
        tokens = self._writer.tokens
        config = replace(self._config, step_cap=_CANVAS_STEPS, freezes=False, follows_entropy=False)
        noise = Noise(self._job.sampling.seed or 0, len(tokens), config.canvas_length, self._vocabulary_size)
        return Canvas(config, SamplingParams(), noise, SeedCanvas((tokens[-1],), pinned=(0,)))

    def _denoise(self, output: CanvasOutput) -> Progress:
        canvas = self._canvas
        assert canvas
        canvas.advance(output)
        guess = self._before_stop(canvas.best[1:])
        confidence = canvas.confidence[1 : len(guess) + 1]
        likely = int(np.cumprod(confidence >= _WORTH_DRAFTING).sum())
        if canvas.done or (confidence >= SURE).all() or (canvas.steps > 1 and not likely):
            self._drafter.take_canvas(guess[:likely], canvas.steps)
            self._canvas, self._step = None, self._next_step()
        return Progress()

    def _before_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: self._config.first_stop(tokens)]


def _uniforms(seed: int, start: int, count: int) -> np.ndarray:
    """One for each position. They depend on nothing else, so any replica draws the same."""
    text = b"causal %d %%d" % seed
    digests = b"".join([sha256(text % position).digest() for position in range(start, start + count)])
    first_48_bits = np.frombuffer(digests, ">u8")[::4] >> 16
    return first_48_bits / 2**48
