"""One request's part in a step: what its decoder gives the model, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from serve_app.engine.model.batch import CanvasState
from serve_app.engine.model.token_counts import TokenCounts
from serve_app.jobs import SamplingParams


@dataclass(frozen=True)
class CanvasInput:
    noise: np.ndarray  # [width]: tokens for the positions that `state` did not keep
    uniforms: np.ndarray  # [width]: for the draw
    state: CanvasState | None  # None at a first step, which keeps nothing and is conditioned on zeros
    temperature: float  # the schedule's
    entropy_bound: float
    sampling: SamplingParams
    follows_entropy: bool = False  # The device then works the temperature out.
    freezes: bool = False
    pinned: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.noise)


@dataclass(frozen=True)
class TokenInput:
    """Draw the next token, and the one that would follow each token of the draft. That makes 1 + len(draft) rows."""

    draft: list[int]
    uniforms: np.ndarray  # [rows]
    sampling: SamplingParams
    token_counts: TokenCounts | None = None
    allowed: np.ndarray | None = None  # [rows, vocabulary / 8]: a bit for each token, lowest first
    last_token: Tensor | None = None  # [1]: the token before these, if only the device knows it yet


StepInput = CanvasInput | TokenInput | None  # With None a decoder gets its last token's row, and nothing is drawn.


@dataclass(frozen=True)
class PendingOutput:
    """What a step that is still running will hand to the next, without the host."""

    state: CanvasState | None = None  # of a canvas
    token: Tensor | None = None  # [1]: the first that a `TokenInput` draws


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
    hidden: Tensor  # the canvas's rows, or without a canvas those of the last token and the draft
    canvas: CanvasOutput | None = None
    drawn: Sequence[int] = ()  # for a `TokenInput`. It is short if pages were, and has -1 where the logits were NaN.
    unmasked: Sequence[int] = ()  # beside each of those, the likeliest token before `allowed` was applied
    is_followed: bool = False  # whether the step that `look_ahead` gave is queued already
