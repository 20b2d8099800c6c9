"""What a reply is made of, in no protocol's terms. Parts never overlap: each is closed before another opens."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from serve_app.conversation import ToolCall
from serve_app.jobs import Block, DraftSource

PartKind = Literal["thought", "text"]
FinishReason = Literal["end", "calls", "stop_string", "length", "context", "paused"]
MANY_SCORES = 1024  # A block with more log probabilities than this is handled off the event loop.


@dataclass(frozen=True)
class Started:
    """A replica has taken the request, or it is waiting for one. Always the first event."""

    prompt_tokens: int


@dataclass(frozen=True)
class Logprob:
    token: int
    piece: bytes
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: list["Logprob"] = field(default_factory=list)
    rank: int = 1
    is_in_text: bool = True  # Padding, for one, is not.

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True)
class PromptScored:
    logprobs: Callable[[], Iterator[Logprob]]  # made as they are read, which for a long prompt takes seconds


@dataclass(frozen=True)
class Sampled:
    """Every token of a block, control and stop tokens too, for a client that counts positions."""

    tokens: list[int]
    logprobs: list[Logprob]  # one for each token, or none


@dataclass(frozen=True)
class Opened:
    kind: PartKind


@dataclass(frozen=True)
class Delta:
    kind: PartKind
    text: str
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass(frozen=True)
class Closed:
    kind: PartKind
    text: str  # the whole part
    cut: bool = False  # by the token limit


@dataclass(frozen=True)
class Called:
    call: ToolCall


@dataclass(frozen=True)
class WebSource:
    url: str
    title: str
    snippet: str = ""


@dataclass(frozen=True)
class Searching:
    query: str


@dataclass(frozen=True)
class Searched:
    query: str
    sources: list[WebSource]
    error: str | None = None  # one of Anthropic's codes


@dataclass(frozen=True)
class Drafted:
    block: int
    step: int
    pieces: list[str]
    confidence: list[float]
    accepted: list[bool]


@dataclass(frozen=True)
class CausalPass:
    """One pass of causal decoding: the draft that it checked, how much was kept, and the model's own next token."""

    source: DraftSource | None
    pieces: list[str]
    kept: int
    written: str


@dataclass(frozen=True)
class Checked:
    passes: list[CausalPass]


@dataclass(frozen=True)
class Waiting:
    """Nothing has happened for a while, and the client may need to hear that it is still being served."""


_SUMMED = (
    "completion_tokens",
    "reasoning_tokens",
    "steps",
    "unconverged_blocks",
    "repairs",
    "failed_calls",
    "retries",
    "resumes",
    "endings",
    "drafted_tokens",
    "accepted_tokens",
    "prediction_tokens",
    "accepted_prediction_tokens",
)
_DURATIONS = ("queue_ms", "prompt_ms", "predicted_ms")


def tokens_per_second(tokens: float, milliseconds: float) -> float:
    if not milliseconds:
        return 0.0
    return round(1000 * tokens / milliseconds, 3)


@dataclass
class GenerationStats:
    """What a reply has cost."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    queue_ms: float = 0
    prompt_ms: float = 0
    predicted_ms: float = 0
    steps: int = 0  # passes that predicted
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prediction_tokens: int = 0
    accepted_prediction_tokens: int = 0
    unconverged_blocks: int = 0
    repairs: int = 0
    endings: int = 0
    failed_calls: int = 0  # that the model opened, and that were sent as text
    retries: int = 0
    resumes: int = 0
    searches: int = 0
    replicas: list[str] = field(default_factory=list)  # that have taken its jobs, in order
    finish_reason: FinishReason | None = None
    first_block_at: float | None = None  # on the monotonic clock
    block_steps: list[int] = field(default_factory=list)  # of the blocks that diffusion wrote

    def count(self, block: Block) -> None:
        if block.prefill:
            self.queue_ms += block.prefill.queue_ms
            self.prompt_ms += block.prefill.prompt_ms
        if self.first_block_at is None:
            self.first_block_at = time.monotonic()
        self.steps += block.steps
        self.predicted_ms += block.elapsed_ms
        if not block.converged:
            self.unconverged_blocks += 1
        self.repairs += block.repairs
        self.endings += block.endings
        self.drafted_tokens += block.draft_counts.drafted
        self.accepted_tokens += block.draft_counts.accepted
        self.accepted_prediction_tokens += block.draft_counts.predicted

    @classmethod
    def of_choices(cls, choice_stats: Sequence["GenerationStats"], per_prompt: int | None = None) -> "GenerationStats":
        """The total of a request's choices. They run side by side, so a duration is the longest, not the sum.

        Each run of `per_prompt` choices has the same prompt, which counts once.
        """
        total = cls()
        for name in _SUMMED:
            setattr(total, name, sum(getattr(stats, name) for stats in choice_stats))
        for name in _DURATIONS:
            setattr(total, name, max(getattr(stats, name) for stats in choice_stats))
        size = per_prompt or len(choice_stats)
        for start in range(0, len(choice_stats), size):
            of_one_prompt = choice_stats[start : start + size]
            total.prompt_tokens += of_one_prompt[0].prompt_tokens
            total.cached_tokens += min(stats.cached_tokens for stats in of_one_prompt)
        total.block_steps = [steps for stats in choice_stats for steps in stats.block_steps]
        return total

    @property
    def timings(self) -> dict[str, float]:
        """The first eight have the names that llama.cpp gives them."""
        return {
            "prompt_n": self.prompt_tokens - self.cached_tokens,
            "cache_n": self.cached_tokens,
            "prompt_ms": round(self.prompt_ms, 3),
            "predicted_n": self.completion_tokens,
            "predicted_ms": round(self.predicted_ms, 3),
            "predicted_per_second": tokens_per_second(self.completion_tokens, self.predicted_ms),
            "draft_n": self.drafted_tokens,
            "draft_n_accepted": self.accepted_tokens,
            "queue_ms": round(self.queue_ms, 3),
            "blocks": len(self.block_steps),
            "steps": self.steps,
            "unconverged_blocks": self.unconverged_blocks,
            "repairs": self.repairs,
            "endings": self.endings,
            "retries": self.retries,
            "resumes": self.resumes,
        }


@dataclass(frozen=True)
class Finished:
    """Always the last event. "context" means that the window is full, "paused" that the rounds of search ran out."""

    reason: FinishReason
    stats: GenerationStats
    stop_string: str | None = None

    @property
    def cut(self) -> bool:
        return self.reason in ("length", "context")


PartEvent = Opened | Delta | Closed | Called | Searching | Searched
Event = Started | PromptScored | Sampled | PartEvent | Drafted | Checked | Waiting | Finished
