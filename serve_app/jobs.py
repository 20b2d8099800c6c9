"""The plain data that travels between the ingress and the engine: token ids in, blocks of token ids out."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

Decoding = Literal["diffusion", "causal"]
TemperatureSchedule = Literal["linear", "entropy"]
DraftSource = Literal["prediction", "context", "canvas"]
DRAFT_SOURCES: tuple[DraftSource, ...] = get_args(DraftSource)


@dataclass(frozen=True)
class SeedCanvas:
    """What a reply's first canvas starts as, in place of noise."""

    tokens: tuple[int, ...]
    pinned: tuple[int, ...] = ()  # positions that keep their token at every step


@dataclass(frozen=True)
class SamplingParams:
    """What a request asks of the engine. This one record goes from the request's schema to the decoder.

    A field of `SampledRequest` or `ChoicesRequest` fills the field of the same name here.
    None means the server's value, or the checkpoint's.
    """

    seed: int | None = None
    decoding: Decoding | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0
    min_tokens: int = 0  # of the whole reply, before a stop token may come
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()  # the client's own, which hold with `ignore_eos` too
    cache_salt: str = ""  # Only jobs with the same one share prefixes.

    # What the client wants to see beside the tokens.
    top_logprobs: int | None = None  # None for no scores at all
    logprob_token_ids: tuple[int, ...] = ()  # listed in each score in place of the likeliest
    prompt_logprobs: int | None = None  # as `top_logprobs`, for the prompt's own tokens
    include_drafts: bool = False

    # These shape a canvas.
    max_steps: int | None = None
    canvas_length: int | None = None
    entropy_bound: float | None = None
    confidence_threshold: float | None = None
    late_confidence_threshold: float | None = None
    temperature_schedule: TemperatureSchedule | None = None
    freeze: bool | None = None  # whether a position that has been accepted keeps its token for good
    step_cap: int | None = None  # Unlike `max_steps`, it leaves the temperature's schedule as it is.
    seed_canvas: SeedCanvas | None = None
    read_only: bool = False  # The reply is one canvas, stop tokens and all.

    # Only causal decoding has these.
    draft_sources: tuple[DraftSource, ...] | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1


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
    # The special tokens around a call, and around each of its strings.
    open_call: int | None = None
    end_call: int | None = None
    quote: int | None = None
    fails_if_incomplete: bool = False  # if the model stops before the grammar allows it to


@dataclass(frozen=True)
class Branch:
    """One of several endings to a job's prompt. Its canvas is denoised once, and the first position is read."""

    tokens: list[int]
    canvas: SeedCanvas
    labels: tuple[int, ...]  # the tokens whose scores are wanted
    images: tuple[PlacedImage, ...] = ()  # placed within the whole prompt


@dataclass(frozen=True)
class Job:
    """Continue `tokens` with at most `max_tokens` more."""

    tokens: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # How many of `tokens` are the reply so far, in a job that takes over from another.
    produced: int = 0
    # Lengths of prefixes that later requests are likely to share.
    branch_points: tuple[int, ...] = ()
    # Stands for the API key. Only one owner's jobs share prefixes, and the batch is shared fairly between owners.
    owner: str = ""
    # The owner's share is divided fairly between its users, and its jobs of a lower priority go first.
    user: str = ""
    priority: int = 0
    # The same for all the choices and prompts of one request. Empty for a job that stands alone.
    request_id: str = ""
    # Of the checkpoint that it was written for. Only a replica with the same one may run it.
    fingerprint: str = ""
    # Whether its request has been through the queue already. A full queue then does not refuse it.
    is_admitted: bool = False
    adapter: str | None = None  # the key of one version of a LoRA
    images: tuple[PlacedImage, ...] = ()
    constraint: Constraint | None = None
    first_canvas_length: int | None = None
    prediction: tuple[int, ...] = ()
    branches: tuple[Branch, ...] = ()  # With any, the reply is one block with a token and a score for each.

    def with_sampling(self, **changes: Any) -> "Job":
        return replace(self, sampling=replace(self.sampling, **changes))


@dataclass(frozen=True)
class Accepted:
    """A replica has taken the job. Always the first update."""

    replica: str = ""


@dataclass(frozen=True)
class CanvasDraft:
    """The guess at each position of a canvas after one step."""

    step: int
    tokens: list[int]
    confidence: list[float]
    accepted: list[bool]


@dataclass(frozen=True)
class DraftCheck:
    """One causal pass: the draft that it checked, how much of it was kept, and the model's own token after that."""

    source: DraftSource | None
    draft: list[int]
    kept: int
    written: int


@dataclass(frozen=True)
class Prefill:
    """How the prompt was prefilled."""

    cached_tokens: int
    queue_ms: float
    prompt_ms: float


@dataclass(frozen=True)
class TokenScore:
    logprob: float
    top: list[tuple[int, float]] = field(default_factory=list)
    rank: int = 1


class PackedScores:
    """A prompt's scores in flat arrays. As a million objects they would hold the ingress up while it unpickled them."""

    def __init__(self) -> None:
        self._logprobs = array("d")
        self._ranks = array("i")
        self._top_logprobs = array("d")
        self._top_tokens = array("i")

    def extend(self, scores: Iterable[TokenScore]) -> None:
        """Each must list as many tokens as the others."""
        for score in scores:
            self._logprobs.append(score.logprob)
            self._ranks.append(score.rank)
            self._top_tokens.extend(token for token, _ in score.top)
            self._top_logprobs.extend(logprob for _, logprob in score.top)

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[TokenScore]:
        for index, (logprob, rank) in enumerate(zip(self._logprobs, self._ranks, strict=True)):
            width = len(self._top_tokens) // len(self)
            top = slice(index * width, (index + 1) * width)
            yield TokenScore(logprob, list(zip(self._top_tokens[top], self._top_logprobs[top], strict=True)), rank)


@dataclass(frozen=True)
class DraftCounts:
    drafted: int = 0
    accepted: int = 0
    predicted: int = 0  # tokens of the client's prediction that have appeared in the reply

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(*(own + vars(other)[name] for name, own in vars(self).items()))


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
    endings: int = 0  # times that closing punctuation was added for a model that had stopped
    scores: list[TokenScore] | None = None  # one for each token
    prompt_scores: PackedScores | None = None  # on a job's first block, for each token of the prompt but the first
    # A causal block is whatever has been written since the last, so neighbours can be joined.
    causal: bool = False
    draft_counts: DraftCounts = DraftCounts()
    checks: tuple[DraftCheck, ...] = ()  # if the client wants to see drafts

    def joined(self, later: "Block") -> "Block":
        sums = ["tokens", "steps", "elapsed_ms", "repairs", "endings", "draft_counts", "checks"]
        if self.scores is not None:
            sums.append("scores")
        return replace(self, finish=later.finish, **{name: getattr(self, name) + getattr(later, name) for name in sums})


Update = Accepted | CanvasDraft | Block


@dataclass(frozen=True)
class Load:
    """An engine's state, for metrics."""

    running: int
    waiting: int
    batch_size: int  # of the step just run, if one was
    request_bytes: int  # of the pages that running requests hold
    prefix_bytes: int  # of those that only the prefix cache holds
    budget_bytes: int
    step_seconds: float = 0  # of the step just run
    preemptions: int = 0  # since the engine started
