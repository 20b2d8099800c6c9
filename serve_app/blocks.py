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
    canvas_length: int | None = None
    entropy_bound: float | None = None
    confidence_threshold: float | None = None


@dataclass(frozen=True)
class DecodedImage:
    """An image at the size that the vision tower reads."""

    rgb: bytes = field(repr=False)
    width: int
    height: int
    token_count: int
    digest: bytes


@dataclass(frozen=True)
class PlacedImage:
    start: int
    image: DecodedImage

    @property
    def end(self) -> int:
        return self.start + self.image.token_count


@dataclass(frozen=True)
class Constraint:
    """A Lark grammar, in llguidance's dialect, for all that follows the prompt."""

    grammar: str
    opening: tuple[int, ...] = ()  # written before the first canvas
    end_thought: int | None = None  # takes the place of a stop token inside a thought
    closers: tuple[int, ...] = ()  # special tokens that end a string or a call
    patterns: tuple[str, ...] = ()  # regexes of what strings may have to contain
    signpost: int | None = None  # the grammar allows it before what it requires; it is never written


@dataclass(frozen=True)
class Job:
    """Continue `tokens` with at most `max_tokens` more."""

    tokens: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    # How many of `tokens` are the reply so far, in a job that takes over from another.
    produced: int = 0
    # Lengths of prefixes that later requests are likely to share.
    branch_points: tuple[int, ...] = ()
    # Stands for the API key. Only jobs with the same salt share prefixes, and the batch is shared fairly between salts.
    cache_salt: str = ""
    # The same for all the choices and prompts of one request. Empty for a job that stands alone.
    request_id: str = ""
    adapter: str | None = None  # the name of a LoRA
    images: tuple[PlacedImage, ...] = ()
    constraint: Constraint | None = None
    first_canvas_length: int | None = None
    top_logprobs: int | None = None  # None for no scores at all
    drafts: bool = False


@dataclass(frozen=True)
class Accepted:
    """A replica has taken the job. Always the first update."""


@dataclass(frozen=True)
class Draft:
    """The guess at each position of a canvas after one step."""

    step: int
    tokens: list[int]
    confidence: list[float]
    accepted: list[bool]


@dataclass(frozen=True)
class Prefill:
    """How the prompt was prefilled."""

    cached_tokens: int
    queue_ms: float
    prompt_ms: float


@dataclass(frozen=True)
class Score:
    logprob: float
    top: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Block:
    """Final tokens: up to and including a stop token, and never more than the job's limit."""

    tokens: list[int]
    steps: int
    converged: bool
    elapsed_ms: float = 0
    finish: Literal["stop", "length"] | None = None
    prefill: Prefill | None = None  # on a job's first block
    repairs: int = 0
    scores: list[Score] | None = None  # one for each token


Update = Accepted | Draft | Block


@dataclass(frozen=True)
class Load:
    """An engine's state, for metrics."""

    running: int
    waiting: int
    batch_size: int  # of the step just run, if one was
    request_bytes: int  # of the pages that running requests hold
    prefix_bytes: int  # of those that only the prefix cache holds
    budget_bytes: int
