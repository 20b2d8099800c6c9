"""One block on its way from noise to text."""

import hashlib

import numpy as np

from serve_app.blocks import Draft, Sampling
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.model.batch import CanvasState
from serve_app.engine.model.step import CanvasInput, CanvasOutput
from serve_app.errors import GenerationFailed


class Noise:
    """A block's random numbers. They depend on nothing but the seed and the position, so any replica draws the same."""

    def __init__(self, seed: int, position: int, width: int, vocabulary_size: int) -> None:
        digest = hashlib.sha256(f"{seed} {position}".encode()).digest()
        self._generator = np.random.RandomState(int.from_bytes(digest[4:8]))  # numpy never changes this one's stream.
        self._width, self._vocabulary_size = width, vocabulary_size

    def tokens(self) -> np.ndarray:
        return (self._words() % self._vocabulary_size).astype(np.int32)

    def uniforms(self) -> np.ndarray:
        return (self._words() % 2**24).astype(np.float32) / 2**24

    def _words(self) -> np.ndarray:
        return self._generator.randint(2**32, size=self._width, dtype=np.uint32)


class Canvas:
    """Only `advance` changes it, so a forward pass that failed can be run again."""

    def __init__(self, config: DenoisingConfig, sampling: Sampling, noise: Noise) -> None:
        self._config, self._sampling, self._noise = config, sampling, noise
        self.best: list[int] = []
        self.steps = 0
        self.converged = False
        self._repeats = 0
        self.next_input = self._input(None)

    @property
    def done(self) -> bool:
        return self.converged or self.steps >= self._config.max_steps

    def advance(self, output: CanvasOutput) -> None:
        require_finite(output.entropy)
        self.steps += 1
        self.next_input = self._input(output.state)
        previous, self.best = self.best, output.best.astype(np.int64).tolist()
        self._repeats = self._repeats + 1 if self.best == previous else 0
        stable = self._repeats >= self._config.stability_threshold
        self.converged = stable and max(float(output.entropy.mean()), 0) < self._config.confidence_threshold

    def draft(self, output: CanvasOutput) -> Draft:
        return Draft(self.steps, self.best, output.confidence.tolist(), output.accepted.astype(bool).tolist())

    def _input(self, state: CanvasState | None) -> CanvasInput:
        config, noise = self._config, self._noise
        temperature = config.t_min + (config.t_max - config.t_min) * (config.max_steps - self.steps) / config.max_steps
        return CanvasInput(noise.tokens(), noise.uniforms(), state, temperature, config.entropy_bound, self._sampling)


def require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise GenerationFailed(
            "The model's logits were NaN. If dtype is float16, use bfloat16; else check the weights."
        )
