"""Turn the model's proposals into final blocks: cut at a stop token or the limit, and repaired to fit a grammar."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from serve_app.blocks import Block, Job, Score
from serve_app.engine.decoding.canvas import require_finite
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.model.head import Head
from serve_app.errors import GenerationFailed, IncompleteOutput

if TYPE_CHECKING:
    from serve_app.engine.decoding.grammar import GrammarMatcher

# Each repair costs a new canvas. After this many, a block is finished one token at a time.
MAX_REPAIRS = 3
# A model that stops too soon is made to go on. It gets the shortest ending only after this many tries to stop,
# or if what it then writes does not end within this many tokens.
MAX_EARLY_STOPS, LONGEST_COMPLETION = 16, 1024


@dataclass
class OpenBlock:
    """A block is sent only when whole, so a job that takes over from a lost one needs no state but the tokens."""

    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    steps: int = 0
    repairs: int = 0
    early_stops: int = 0
    deadline: int = 0  # after an early stop, the length of all the tokens at which the model's own time is up
    endings: int = 0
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
        self._earliest_stop = len(job.tokens) - job.produced + job.min_tokens
        self._fails_if_incomplete = bool(job.constraint and job.constraint.fails_if_incomplete)
        if matcher and job.constraint and not job.produced and job.max_tokens:
            opening = list(job.constraint.opening)
            # An opening that reached the limit would end the job before its prompt had been scored.
            if job.prompt_logprobs is None or len(opening) < job.max_tokens:
                self._append(opening[: matcher.accept(opening)])

    @property
    def room(self) -> int:
        return self._limit - len(self.tokens)

    @property
    def left_to_right(self) -> bool:
        return self.block.repairs >= MAX_REPAIRS or self.block.early_stops > 0

    @property
    def is_slow(self) -> bool:
        """Whether writing may walk a grammar or run the head again."""
        return self.matcher is not None or self._top_logprobs is not None

    def take_block(self, **of_the_decoder: Any) -> Block:
        whole, self.block = self.block, OpenBlock()
        scores = None if self._top_logprobs is None else whole.scores
        return Block(
            whole.tokens,
            whole.steps,
            whole.converged,
            finish=self.finish,
            scores=scores,
            repairs=whole.repairs,
            endings=whole.endings,
            **of_the_decoder,
        )

    def write(self, proposal: list[int], hidden: Tensor) -> bool:
        """`hidden` has the row that each token was read from. Returns whether the block is whole."""
        from_canvas = not self.left_to_right
        is_padding = len(proposal) > 1 and set(proposal) == {self._denoising.pad_token}
        if is_padding and self._denoising.stop_tokens and len(self.tokens) != self._pinned_at:
            # It has finished without saying so, and would pad to the limit.
            proposal = [self._denoising.stop_tokens[0]]
        proposal = proposal[: min(self._denoising.first_stop(proposal) + 1, self.room)]
        valid = self.matcher.accept(proposal) if self.matcher else len(proposal) - self._stops_too_soon(proposal)
        self._append(proposal[:valid], hidden)
        if valid < len(proposal):
            self._repair(proposal[valid], hidden[valid : valid + 1])
        if self.block.early_stops and not self.finish:
            if len(self.tokens) >= self.block.deadline:
                self._end_for_it()
            return self.finish is not None
        untouched = from_canvas and valid == len(proposal)
        return untouched or self.finish is not None or len(self.block.tokens) >= self._denoising.canvas_length

    def write_next(self, hidden: Tensor) -> bool:
        """One token, from the encoder's row for the token before it."""
        logits = self._head.logits(hidden)[0].cpu()
        require_finite(logits.numpy())
        return self.write([int(logits.argmax())], hidden)

    def masks_along(self, draft: list[int], vocabulary_size: int) -> np.ndarray | None:
        """What may come next, and after each token of the draft for as far as that fits: a bit for each token."""
        if self.matcher or len(self.tokens) >= self._earliest_stop:
            return self.matcher.masks_along(draft) if self.matcher else None
        masks = np.full((len(draft) + 1, -(-vocabulary_size // 8)), 255, np.uint8)
        for token in self._denoising.stop_tokens:
            masks[: self._earliest_stop - len(self.tokens), token // 8] &= 255 ^ 1 << token % 8
        return masks

    def is_early_stop(self, wanted: int, drawn: int) -> bool:
        """`wanted` is the likeliest token without the grammar's mask. The grammar may still allow it."""
        return (
            self.matcher is not None
            and wanted in self._denoising.stop_tokens
            and drawn not in self._denoising.stop_tokens
        )

    def write_drawn(self, tokens: list[int], hidden: Tensor, instead_of_stop: bool) -> None:
        """Tokens that were drawn under the mask, and so need no repair. The last may stand `instead_of_stop`."""
        self._take_allowed(tokens[:-1], hidden)
        instead_of_stop = instead_of_stop and self.matcher is not None and not self.matcher.may_stop
        if len(tokens) > 1 or not instead_of_stop:
            self.block.early_stops = 0  # It has written something of its own accord.
        if not (instead_of_stop and self._settles_early_stop()):
            self._take_allowed(tokens[-1:], hidden[len(tokens) - 1 :])

    def _take_allowed(self, tokens: list[int], hidden: Tensor) -> None:
        if self.matcher and self.matcher.accept(tokens) < len(tokens):
            raise GenerationFailed("The grammar refused a token that its mask allowed.")
        self._append(tokens, hidden)

    def _stops_too_soon(self, proposal: list[int]) -> bool:
        return len(self.tokens) + len(proposal) <= self._earliest_stop and proposal[-1] in self._denoising.stop_tokens

    def _repair(self, refused: int, hidden: Tensor) -> None:
        is_stop, endings = refused in self._denoising.stop_tokens, self.block.endings
        if not self.matcher:
            ending = torch.tensor([*self._denoising.stop_tokens, self._denoising.pad_token])
            self._append([int(self._head.logits(hidden)[0].cpu().index_fill(0, ending, -torch.inf).argmax())], hidden)
        elif not (is_stop and self._settles_early_stop()):
            # Whitespace fits nearly everywhere and settles nothing, so repairs would pile it up.
            avoid_blanks = is_stop or any(map(self.matcher.is_blank, self.tokens[-1:]))
            self._append(self.matcher.best_allowed(self._head.logits(hidden)[0].cpu(), avoid_blanks), hidden)
        self.block.repairs += self.block.endings == endings

    def _settles_early_stop(self) -> bool:
        """The model wants to stop before its answer is valid. Unless this is True, it must choose another token."""
        assert self.matcher
        if self._fails_if_incomplete:
            raise IncompleteOutput("The model stopped before its answer was valid, and on_incomplete is `fail`.")
        if closing := self.matcher.close_thought():
            self._append(closing)
            return True
        if not self.block.early_stops:  # Half of the room is kept for the ending.
            self.block.deadline = len(self.tokens) + min(self.room // 2, LONGEST_COMPLETION)
        self.block.early_stops += 1
        return (
            self.block.early_stops > MAX_EARLY_STOPS or len(self.tokens) >= self.block.deadline
        ) and self._end_for_it()

    def _end_for_it(self) -> bool:
        assert self.matcher
        ending = self.matcher.shortest_ending(self._denoising.stop_tokens[0])
        self.block.endings += len(ending) > 1
        self._append(ending)
        return bool(ending)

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
