"""The plain data that travels between the ingress and the engine: token ids in, blocks of token ids out."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Sampling:
    """A request's own settings. None means the checkpoint's."""

    seed: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_steps: int | None = None


@dataclass(frozen=True)
class Job:
    """Continue `tokens` with at most `max_tokens` more."""

    tokens: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    # Lengths of prefixes that later requests are likely to share.
    branch_points: tuple[int, ...] = ()


@dataclass(frozen=True)
class Accepted:
    """A replica has taken the job. Always the first update."""


@dataclass(frozen=True)
class Prefill:
    """How the prompt was read."""

    cached_tokens: int
    queue_ms: float
    prompt_ms: float


@dataclass(frozen=True)
class Block:
    """Final tokens: up to and including a stop token, and never more than the job's limit."""

    tokens: list[int]
    steps: int
    converged: bool
    elapsed_ms: float
    finish: Literal["stop", "length"] | None = None
    prefill: Prefill | None = None  # on a job's first block


Update = Accepted | Block
