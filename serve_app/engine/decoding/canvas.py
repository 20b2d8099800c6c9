"""One block on its way from noise to text."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.model.batch import CanvasState
from serve_app.engine.model.step import CanvasInput, CanvasOutput
from serve_app.engine.model.transfer import upload
from serve_app.errors import NanLogits
from serve_app.jobs import CanvasDraft, SamplingParams, SeedCanvas

LATE_STEP = 12  # From here on the looser threshold holds.
SURE = 0.9  # a token's probability
# A block is far from converging while its entropy is this many times the threshold, and this many of its tokens are
# expected to be wrong.
_FAR_ENTROPY = 20
_FAR_WRONG_TOKENS = 2
_ROWS_AT_ONCE = 16


class Noise:
    """A block's random numbers. They depend on nothing but the seed and the position, so any replica draws the same."""

    def __init__(self, seed: int, position: int, width: int, vocabulary_size: int) -> None:
        digest = hashlib.sha256(f"{seed} {position}".encode()).digest()
        generator = np.random.RandomState(int.from_bytes(digest[4:8]))  # numpy never changes this one's stream.
        self.width = width
        self._words = _rows_of_words(generator, width)
        self._vocabulary_size = vocabulary_size

    def tokens(self) -> np.ndarray:
        return (next(self._words) % self._vocabulary_size).astype(np.int32)

    def uniforms(self) -> np.ndarray:
        return (next(self._words) % 2**24).astype(np.float32) / 2**24


def _rows_of_words(generator: np.random.RandomState, width: int) -> Iterator[np.ndarray]:
    while True:  # A call costs more than a few thousand numbers do.
        yield from generator.randint(2**32, size=(_ROWS_AT_ONCE, width), dtype=np.uint32)


class Canvas:
    """Only `advance` moves it on, so a forward pass that failed can be run again."""

    def __init__(
        self, config: DenoisingConfig, sampling: SamplingParams, noise: Noise, seed: SeedCanvas | None = None
    ) -> None:
        self._config = config
        self._sampling = replace(sampling, temperature=0) if config.freezes else sampling  # It fixes the best token.
        self._noise = noise
        self._seed = np.array(seed.tokens if seed else (), np.int32)  # It may be narrower than the canvas.
        self._pins = seed.pinned if seed else ()
        self._pinned = np.array(self._pins, np.int64)
        self.best: list[int] = []
        self.confidence = np.ones(noise.width, np.float32)
        self.steps = 0
        self.converged = False
        self._repeats = 0
        self._entropy = math.inf
        self._frozen = np.zeros(noise.width, bool)
        self._unfrozen_entropy = math.inf  # in all
        self._following: CanvasInput | None = None
        self.next_input = self._input(0, None)

    @property
    def done(self) -> bool:
        return self.converged or self.steps in (self._config.max_steps, self._config.step_cap)

    @property
    def may_end_next(self) -> bool:
        """Whether the next step is the last that is allowed, or has a fair chance to converge."""
        config = self._config
        step = self.steps + 1
        if step in (config.max_steps, config.step_cap):
            return True
        if config.freezes:
            return self._unfrozen_entropy <= _FAR_ENTROPY * config.entropy_bound or (~self._frozen).sum() == 1
        most_repeats = self._repeats + 1 if self.steps else 0
        if most_repeats < config.stability_threshold or not self._threshold(step):
            return False
        is_far = (
            self._entropy > _FAR_ENTROPY * self._threshold(step) and (1 - self.confidence).sum() > _FAR_WRONG_TOKENS
        )
        return not is_far

    def input_after(self, state: CanvasState) -> CanvasInput:
        """The input after `next_input`, whose step leaves this state. Its noise is drawn once."""
        if self._following is None:
            self._following = self._input(self.steps + 1, self._without_pins(state))
        return self._following

    def advance(self, output: CanvasOutput) -> None:
        require_finite(output.entropy)
        self.next_input = self.input_after(output.state)
        self._following = None
        self.steps += 1
        previous = self.best
        self.best = self._with_pins(output.best.astype(np.int64)).tolist()
        if self._config.freezes:
            self._freeze(output)
        else:
            self._judge(output, is_unchanged=self.best == previous)
        self.confidence[self._pinned] = 1

    def proposal(self) -> list[int]:
        """An unconverged block can start a loop of one token, which later blocks would copy. It is cut there."""
        best = np.array(self.best)
        if self.converged or not self._config.cuts_repeats or (best == self._config.pad_token).all():
            return self.best
        same = best[1:] == best[:-1]
        doubtful = (np.append(same, False) | np.append(False, same)) & (self.confidence < SURE)
        if not doubtful.any():
            return self.best
        first_doubtful = int(doubtful.argmax())
        return self.best[: max(first_doubtful, 1)]

    def draft(self, output: CanvasOutput) -> CanvasDraft:
        accepted = output.accepted.astype(bool)
        accepted[self._pinned] = True
        return CanvasDraft(self.steps, self.best, self.confidence.tolist(), accepted.tolist())

    def _judge(self, output: CanvasOutput, is_unchanged: bool) -> None:
        """The reference rule: a block is done when it is both stable and sure."""
        self.confidence = output.confidence.copy()
        self._repeats = self._repeats + 1 if is_unchanged else 0
        self._entropy = max(float(output.entropy.sum() / len(output.entropy)), 0)
        stable = self._repeats >= self._config.stability_threshold
        self.converged = stable and self._entropy < self._threshold(self.steps)

    def _freeze(self, output: CanvasOutput) -> None:
        """A block is done when every position has been accepted. Each keeps the confidence that it had then."""
        self.confidence = np.where(self._frozen, self.confidence, output.confidence)
        self._frozen = output.accepted > 0
        self._unfrozen_entropy = float(output.entropy[~self._frozen].sum())
        self.converged = bool(self._frozen.all())

    def _threshold(self, step: int) -> float:
        if step < LATE_STEP:
            return self._config.confidence_threshold
        return max(self._config.confidence_threshold, self._config.late_confidence_threshold)

    def _input(self, steps_done: int, state: CanvasState | None) -> CanvasInput:
        config = self._config
        noise = self._noise
        temperature = config.t_min + (config.t_max - config.t_min) * (config.max_steps - steps_done) / config.max_steps
        tokens = self._with_pins(noise.tokens())
        if state is None:
            tokens[: len(self._seed)] = self._seed
        return CanvasInput(
            tokens,
            noise.uniforms(),
            state,
            temperature,
            config.entropy_bound,
            self._sampling,
            follows_entropy=config.follows_entropy,
            freezes=config.freezes,
            pinned=self._pins,
        )

    def _with_pins(self, tokens: np.ndarray) -> np.ndarray:
        tokens[self._pinned] = self._seed[self._pinned]
        return tokens

    def _without_pins(self, state: CanvasState) -> CanvasState:
        """A pinned position keeps no draw, so it gets its token with the noise. It is conditioned on zeros."""
        if not len(self._pinned):
            return state
        pinned = upload(self._pinned, state.kept_tokens.device)
        kept_tokens = state.kept_tokens.index_fill(0, pinned, -1)
        return replace(state, kept_tokens=kept_tokens, conditioning=state.conditioning.index_fill(0, pinned, 0))


def require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise NanLogits
