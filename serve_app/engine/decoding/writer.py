"""Turn the model's proposals into final blocks: cut at a stop token or the limit, and repaired to fit a grammar."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.decoding.canvas import require_finite
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.kernels.causal_sampler import mask_bytes
from serve_app.engine.model.head import Head
from serve_app.errors import GenerationFailed, IncompleteOutput
from serve_app.jobs import Block, Job, TokenScore

if TYPE_CHECKING:
    from serve_app.engine.decoding.grammar import GrammarMatcher

# Each repair costs a new canvas. After this many, a block is finished one token at a time.
MAX_REPAIRS = 3
# A model that stops too soon is made to go on, by at most this many tokens in a row that it did not want.
MAX_EARLY_STOPS = 16
_ALL_BITS = 0xFF


@dataclass
class OpenBlock:
    """A block is sent only when whole, so a job that takes over from a lost one needs no state but the tokens."""

    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    steps: int = 0
    repairs: int = 0
    early_stops: int = 0  # since the model last wrote a token of its own accord
    has_stopped_early: bool = False
    endings: int = 0
    converged: bool = True


class Writer:
    def __init__(self, job: Job, denoising: DenoisingConfig, head: Head, matcher: "GrammarMatcher | None") -> None:
        self.tokens = list(job.tokens)
        self.block = OpenBlock()
        self.finish: Literal["stop", "length"] | None = None
        self._limit = len(job.tokens) + job.max_tokens
        sampling = job.sampling
        reply_start = len(job.tokens) - job.produced
        has_pins = bool(sampling.seed_canvas and sampling.seed_canvas.pinned)
        self._pinned_at = reply_start if has_pins else None
        self._top_logprobs = sampling.top_logprobs
        self._logprob_tokens = sampling.logprob_token_ids
        self._denoising = denoising
        self._head = head
        self.matcher = matcher
        self._earliest_stop = reply_start + sampling.min_tokens
        # A model that pads has finished without saying so.
        self._ends_at_padding = bool(denoising.stop_tokens) and not sampling.ignore_eos
        self._endings = set(denoising.stop_tokens)
        if self._ends_at_padding:
            self._endings.add(denoising.pad_token)
        self._fails_if_incomplete = bool(job.constraint and job.constraint.fails_if_incomplete)
        if matcher and job.constraint and not job.produced and job.max_tokens:
            opening = list(job.constraint.opening)
            # An opening that reached the limit would end the job before its prompt had been scored.
            if sampling.prompt_logprobs is None or len(opening) < job.max_tokens:
                self._append(opening[: matcher.accept(opening)])

    @property
    def room(self) -> int:
        return self._limit - len(self.tokens)

    @property
    def left_to_right(self) -> bool:
        return self.block.repairs >= MAX_REPAIRS or self.block.has_stopped_early

    @property
    def is_slow(self) -> bool:
        """Whether writing may walk a grammar or run the head again."""
        return self.matcher is not None or self._top_logprobs is not None

    def take_block(self, **of_the_decoder: Any) -> Block:
        whole = self.block
        self.block = OpenBlock()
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
        if is_padding and self._ends_at_padding and len(self.tokens) != self._pinned_at:
            # It has finished without saying so, and would pad to the limit.
            proposal = [self._denoising.stop_tokens[0]]
        proposal = proposal[: min(self._denoising.first_stop(proposal) + 1, self.room)]
        valid = self._valid_length(proposal)
        self._append(proposal[:valid], hidden)
        if valid:
            self.block.early_stops = 0
        if valid < len(proposal):
            self._repair(proposal[valid:], hidden[valid : valid + 1])
        if self.block.early_stops and not self.finish:
            return False
        untouched = from_canvas and valid == len(proposal)
        return untouched or self.finish is not None or len(self.block.tokens) >= self._denoising.canvas_length

    def write_next(self, hidden: Tensor) -> bool:
        """One token, from the encoder's row for the token before it."""
        logits = self._head.logits(hidden)[0].cpu()
        require_finite(logits.numpy())
        return self.write([int(logits.argmax())], hidden)

    def masks_along(self, draft: list[int], vocabulary_size: int) -> np.ndarray | None:
        """What may come next, and after each token of the draft for as far as that fits: a bit for each token."""
        if self.matcher:
            return self.matcher.masks_along(draft)
        too_soon = self._earliest_stop - len(self.tokens)  # positions
        if too_soon <= 0:
            return None
        masks = np.full((len(draft) + 1, mask_bytes(vocabulary_size)), _ALL_BITS, np.uint8)
        for token in self._denoising.stop_tokens:
            byte, bit = divmod(token, 8)
            masks[:too_soon, byte] &= _ALL_BITS ^ (1 << bit)
        return masks

    def may_be_early_stop(self, wanted: int) -> bool:
        """`wanted` is the likeliest token without the grammar's mask."""
        return self.matcher is not None and wanted in self._endings

    def write_drawn(self, tokens: list[int], hidden: Tensor, wanted: int) -> None:
        """Tokens that were drawn under the mask, and so need no repair. `wanted` goes with the last of them."""
        *earlier, last = tokens
        self._take_allowed(earlier, hidden)
        row = hidden[len(earlier) : len(tokens)]
        is_stopping = self.may_be_early_stop(wanted) or self.block.early_stops > 0
        if not (is_stopping and self.matcher and not self.matcher.allows(wanted)):
            self.block.early_stops = 0
        elif self._settles_early_stop():
            return
        else:
            if self.matcher.is_blank(last):
                last = self.matcher.best_allowed(self._head.logits(row)[0].cpu(), avoid_blanks=True)
            self._require_no_invented_call(last)
            self.block.repairs += 1
        self._take_allowed([last], row)

    def _take_allowed(self, tokens: list[int], hidden: Tensor) -> None:
        if self.matcher and self.matcher.accept(tokens) < len(tokens):
            raise GenerationFailed("The grammar refused a token that its mask allowed.")
        self._append(tokens, hidden)

    def _valid_length(self, proposal: list[int]) -> int:
        if self.matcher:
            return self.matcher.accept(proposal)
        is_too_short = len(self.tokens) + len(proposal) <= self._earliest_stop
        if is_too_short and proposal[-1] in self._denoising.stop_tokens:
            return len(proposal) - 1
        return len(proposal)

    def _repair(self, refused: list[int], hidden: Tensor) -> None:
        is_stopping = self._endings.issuperset(refused) or self.block.early_stops > 0
        if self.matcher and is_stopping and self._settles_early_stop():
            return
        self.block.repairs += 1
        logits = self._head.logits(hidden)[0].cpu()
        if not self.matcher:
            self._append([int(logits.index_fill(0, torch.tensor(list(self._endings)), -torch.inf).argmax())], hidden)
            return
        # Whitespace fits nearly everywhere and settles nothing, so repairs would pile it up.
        avoid_blanks = is_stopping or any(map(self.matcher.is_blank, self.tokens[-1:]))
        token = self.matcher.best_allowed(logits, avoid_blanks)
        if is_stopping:
            self._require_no_invented_call(token)
        self._append(self.matcher.take_with_forced(token), hidden)

    def _settles_early_stop(self) -> bool:
        """The model wants to stop. Unless this is True, it must choose another token."""
        assert self.matcher
        stop = [self._denoising.stop_tokens[0]]
        if self.matcher.may_stop:
            self._append(stop)
            return True
        if self._fails_if_incomplete:
            raise _incomplete("on_incomplete is `fail`")
        if closing := self.matcher.close_thought():
            self._append(closing)
            return True
        # Only the model's own tokens are closed. Those that it was made to write need not be a value that it meant.
        if not self.block.early_stops and (closing := self.matcher.close_what_is_open()):
            self.block.endings += 1
            self._append(closing + stop)
            return True
        self.block.early_stops += 1
        self.block.has_stopped_early = True
        if self.block.early_stops > MAX_EARLY_STOPS:
            raise _incomplete("would not go on")
        return False

    def _require_no_invented_call(self, token: int) -> None:
        """`token` stands where the model wanted to stop. A client acts on a call unread, so it must decide none."""
        assert self.matcher
        if self.matcher.would_decide_a_call(token):
            raise _incomplete("gave no value where its call needs one")

    def _append(self, tokens: list[int], hidden: Tensor | None = None) -> None:
        tokens = tokens[: self.room]
        self.tokens += tokens
        self.block.tokens += tokens
        if self._top_logprobs is not None:
            scores = []
            if hidden is not None:
                rows = hidden[: len(tokens)]
                scores = self._head.scores(rows, tokens[: len(rows)], self._top_logprobs, self._logprob_tokens)
            self.block.scores += scores + [TokenScore(0.0)] * (len(tokens) - len(scores))  # A forced token is certain.
        if tokens and tokens[-1] in self._denoising.stop_tokens:
            self.finish = "stop"
        elif not self.room:
            self.finish = "length"


def _incomplete(reason: str) -> IncompleteOutput:
    return IncompleteOutput(f"The model stopped before its answer was valid, and {reason}.")
