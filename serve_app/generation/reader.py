"""Read one reply's blocks into events, and notice where the reply must end or its thought be closed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from serve_app.events import MANY_SCORES, Event, Finished, FinishReason, GenerationStats, Logprob, PromptScored, Sampled
from serve_app.gemma.parsing.parser import Fragment
from serve_app.gemma.vocabulary import Control, Vocabulary
from serve_app.generation.parts import PartWriter
from serve_app.generation.plan import Plan
from serve_app.jobs import Block, TokenScore

_LONG_REPLY = 1024


class Reader:
    def __init__(self, plan: Plan, vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []
        self.thought_tokens = 0
        self.parts = PartWriter(plan.options.stop)
        self.reason: FinishReason | None = None
        self._plan = plan
        self._vocabulary = vocabulary
        self._parser = plan.new_parser()
        self._scored: list[Event] = []
        self._piece = cache(partial(_piece_of, vocabulary))

    @property
    def failed_calls(self) -> int:
        return self._parser.failed_calls

    def read(self, block: Block) -> bool:
        """Returns False if it closed a thought, after which the rest of the job is of no use."""
        if block.prompt_scores is not None:
            prompt = partial(_prompt_logprobs, self._plan.job.tokens, block.prompt_scores, self._piece)
            self._scored.append(PromptScored(prompt))
        if not self._plan.options.lists_every_token:
            return self._read_tokens(block, block.scores)
        before = len(self.tokens)
        uninterrupted = self._read_tokens(block, None)
        tokens = self.tokens[before:]
        scores = (block.scores or [])[: len(tokens)]
        if scores and not uninterrupted:
            scores[-1] = TokenScore(0.0)  # The budget forced the thought's end, so that token was certain.
        self._scored.append(Sampled(tokens, list(map(self._logprob, tokens, scores))))
        return uninterrupted

    def is_slow_to_read(self, block: Block) -> bool:
        """Scores take long, and so does the end of a long call or answer, which is parsed all at once."""
        if sum(len(score.top) for score in block.scores or ()) > MANY_SCORES:
            return True
        may_end_something = block.finish or any(map(self._vocabulary.control, block.tokens))
        return len(self.tokens) + len(block.tokens) > _LONG_REPLY and bool(may_end_something)

    def take(self) -> list[Event]:
        scored = self._scored
        self._scored = []
        return scored + self.parts.take()

    def _read_tokens(self, block: Block, scores: list[TokenScore] | None) -> bool:
        tokens = list(block.tokens)
        stop_token = tokens.pop() if block.finish == "stop" else None
        for index, token in enumerate(tokens):
            if self._over_budget and token != self._vocabulary.id(Control.END_CHANNEL):
                self._close_thought()
                return False
            self._feed(token, scores[index] if scores else None)
            if self.parts.stop_string is not None or (self._plan.one_call and self.parts.calls):
                self._finish(cut=False)
                return True
        if stop_token is not None:
            self.tokens.append(stop_token)
        if block.finish:
            self._end(stop_token)
        return True

    def finished(self, stats: GenerationStats) -> Finished:
        assert self.reason
        return Finished(self.reason, stats, self.parts.stop_string)

    @property
    def _over_budget(self) -> bool:
        budget = self._plan.options.thinking_budget
        parser = self._parser
        spent = budget is not None and self.thought_tokens >= budget
        return spent and parser.in_thought and parser.thinking and parser.can_be_interrupted

    def _close_thought(self) -> None:
        self._feed(self._vocabulary.id(Control.END_CHANNEL), None)
        self._parser.thinking = False  # A further thought is not shown, unless it is all the answer that there is.
        if len(self.tokens) >= self._plan.job.max_tokens:
            self._end(None)

    def _feed(self, token: int, score: TokenScore | None) -> None:
        parser = self._parser
        if score and parser.in_answer and (parser.is_raw or self._vocabulary.bytes_of(token)):
            self.parts.note(self._logprob(token, score))
        self.parts.stops_apply = len(self.tokens) >= self._plan.options.sampling.min_tokens
        self._add(parser.feed(token))
        self.tokens.append(token)
        if parser.in_thought and parser.thinking:
            self.thought_tokens += 1

    def _end(self, stop_token: int | None) -> None:
        # A client's own stop token may fall anywhere, so it must not complete a call as the model's would.
        is_the_clients = stop_token in self._plan.job.sampling.stop_token_ids
        may_cut_a_call = is_the_clients and stop_token != self._vocabulary.id(Control.END_CALL)
        self._add(self._parser.finish(None if may_cut_a_call else stop_token))
        self._finish(cut=stop_token is None)

    def _add(self, fragments: Iterable[Fragment]) -> None:
        for fragment in fragments:
            if not (self._plan.one_call and self.parts.calls):
                self.parts.add(fragment)

    def _finish(self, cut: bool) -> None:
        self.parts.finish(cut)
        if self.parts.stop_string is not None and not self.parts.calls:
            self.reason = "stop_string"
        elif cut:
            # Fewer tokens than the job allowed: the replica's memory was the limit.
            short = len(self.tokens) < self._plan.job.max_tokens
            self.reason = "context" if self._plan.limited_by_context or short else "length"
        else:
            self.reason = "calls" if self.parts.calls else "end"

    def _logprob(self, token: int, score: TokenScore) -> Logprob:
        is_in_text = bool(self._vocabulary.bytes_of(token) or self._vocabulary.control(token))
        return replace(_named(token, score, self._piece), is_in_text=is_in_text)


def _prompt_logprobs(
    tokens: list[int], scores: Iterable[TokenScore], piece: Callable[[int], bytes]
) -> Iterator[Logprob]:
    yield Logprob(tokens[0], piece(tokens[0]), None)
    for token, score in zip(tokens[1:], scores, strict=False):
        yield _named(token, score, piece)


def _named(token: int, score: TokenScore, piece: Callable[[int], bytes]) -> Logprob:
    top = [Logprob(other, piece(other), logprob) for other, logprob in score.top]
    return Logprob(token, piece(token), score.logprob, top, score.rank)


def _piece_of(vocabulary: Vocabulary, token: int) -> bytes:
    return vocabulary.bytes_of(token) or vocabulary.piece(token).encode()
