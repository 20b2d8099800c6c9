"""Turn the model's proposals into final blocks: cut at a stop token or the limit, and repaired to fit a grammar."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from serve_app.blocks import Block, Job, Score
from serve_app.engine.decoding.canvas import require_finite
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.model.head import Head
from serve_app.errors import GenerationFailed

if TYPE_CHECKING:
    from serve_app.engine.decoding.grammar import GrammarMatcher

# Each repair costs a new canvas. After this many, a block is finished one token at a time.
MAX_REPAIRS = 3


@dataclass
class OpenBlock:
    """A block is sent only when whole, so a job that takes over from a lost one needs no state but the tokens."""

    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    steps: int = 0
    repairs: int = 0
    converged: bool = True


class Writer:
    def __init__(self, job: Job, denoising: DenoisingConfig, head: Head, matcher: "GrammarMatcher | None") -> None:
        self.tokens = list(job.tokens)
        self.block = OpenBlock()
        self.finish: Literal["stop", "length"] | None = None
        self._limit = len(job.tokens) + job.max_tokens
        self._pinned_at = len(job.tokens) - job.produced if job.seed_canvas and job.seed_canvas.pinned else None
        self._top_logprobs, self._logprob_tokens = job.top_logprobs, job.logprob_tokens
        self._denoising, self._head, self.matcher = denoising, head, matcher
        if matcher and job.constraint and not job.produced:
            opening = list(job.constraint.opening)
            # An opening that reached the limit would end the job before its prompt had been scored.
            if job.prompt_logprobs is None or len(opening) < job.max_tokens:
                self._append(opening[: matcher.accept(opening)])

    @property
    def room(self) -> int:
        return self._limit - len(self.tokens)

    @property
    def left_to_right(self) -> bool:
        return self.block.repairs >= MAX_REPAIRS

    @property
    def is_slow(self) -> bool:
        """Whether writing may walk a grammar or run the head again."""
        return self.matcher is not None or self._top_logprobs is not None

    def take_block(self) -> Block:
        whole, self.block = self.block, OpenBlock()
        scores = None if self._top_logprobs is None else whole.scores
        return Block(
            whole.tokens, whole.steps, whole.converged, finish=self.finish, repairs=whole.repairs, scores=scores
        )

    def write(self, proposal: list[int], hidden: Tensor) -> bool:
        """`hidden` has the row that each token was read from. Returns whether the block is whole."""
        from_canvas = not self.left_to_right
        is_padding = len(proposal) > 1 and set(proposal) == {self._denoising.pad_token}
        if is_padding and self._denoising.stop_tokens and len(self.tokens) != self._pinned_at:
            # It has finished without saying so, and would pad to the limit.
            proposal = [self._denoising.stop_tokens[0]]
        stops = (index + 1 for index, token in enumerate(proposal) if token in self._denoising.stop_tokens)
        proposal = proposal[: min(next(stops, len(proposal)), self.room)]
        valid = self.matcher.accept(proposal) if self.matcher else len(proposal)
        self._append(proposal[:valid], hidden)
        if valid < len(proposal):
            self._repair(proposal[valid], hidden[valid : valid + 1])
        untouched = from_canvas and valid == len(proposal)
        return untouched or self.finish is not None or len(self.block.tokens) >= self._denoising.canvas_length

    def write_next(self, hidden: Tensor) -> bool:
        """One token, from the encoder's row for the token before it."""
        logits = self._head.logits(hidden)[0].cpu()
        require_finite(logits.numpy())
        return self.write([int(logits.argmax())], hidden)

    def write_drawn(self, tokens: list[int], hidden: Tensor) -> None:
        """Tokens that were drawn under the grammar's mask, and so need no repair."""
        if self.matcher and self.matcher.accept(tokens) < len(tokens):
            raise GenerationFailed("The grammar refused a token that its mask allowed.")
        self._append(tokens, hidden)

    def _repair(self, refused: int, hidden: Tensor) -> None:
        assert self.matcher
        self.block.repairs += 1
        if refused in self._denoising.stop_tokens and (ending := self.matcher.wind_up(refused)):
            self._append(ending)
        else:
            previous = self.tokens[-1] if self.tokens else None
            self._append(self.matcher.best_allowed(self._head.logits(hidden)[0].cpu(), previous), hidden)

    def _append(self, tokens: list[int], hidden: Tensor | None = None) -> None:
        tokens = tokens[: self.room]
        self.tokens += tokens
        self.block.tokens += tokens
        if self._top_logprobs is not None:
            wanted = self._top_logprobs, self._logprob_tokens
            scores = [] if hidden is None else self._head.scores(hidden[: len(tokens)], tokens[: len(hidden)], *wanted)
            self.block.scores += scores + [Score(0.0)] * (len(tokens) - len(scores))  # A forced token is certain.
        if tokens and tokens[-1] in self._denoising.stop_tokens:
            self.finish = "stop"
        elif not self.room:
            self.finish = "length"
