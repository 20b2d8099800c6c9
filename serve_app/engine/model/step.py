"""One request's part in a step: what its decoder gives the model, and what it gets back."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from serve_app.blocks import Sampling
from serve_app.engine.model.batch import CanvasState


@dataclass(frozen=True)
class CanvasInput:
    noise: np.ndarray  # [width]: tokens for the positions that `state` did not keep
    uniforms: np.ndarray  # [width]: for the draw
    state: CanvasState | None  # None at a first step, which keeps nothing and is conditioned on zeros
    temperature: float  # the schedule's
    entropy_bound: float
    sampling: Sampling

    def __len__(self) -> int:
        return len(self.noise)


@dataclass(frozen=True)
class CanvasOutput:
    """The arrays are [width], on the host."""

    best: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    accepted: np.ndarray
    state: CanvasState


@dataclass(frozen=True)
class StepOutput:
    hidden: Tensor  # the canvas's rows, or without a canvas the last token's row
    canvas: CanvasOutput | None = None
