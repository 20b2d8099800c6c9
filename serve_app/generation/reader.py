"""Read one reply's blocks into events, and notice where the reply must end or its thought be closed."""

from serve_app.blocks import Block, Score
from serve_app.events import Finished, FinishReason, Logprob, Tally
from serve_app.gemma.vocabulary import Control, Vocabulary
from serve_app.generation.parts import PartWriter
from serve_app.generation.plan import Plan


class Reader:
    def __init__(self, plan: Plan, vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []
        self.thought_tokens = 0
        self.parts = PartWriter(plan.options.stop)
        self.reason: FinishReason | None = None
        self._plan, self._vocabulary = plan, vocabulary
        self._parser = plan.new_parser()

    def read(self, block: Block) -> bool:
        """Returns False if it closed a thought, after which the rest of the job is of no use."""
        stop_token = block.tokens[-1] if block.finish == "stop" else None
        for index, token in enumerate(block.tokens[:-1] if stop_token is not None else block.tokens):
            if self._over_budget and token != self._vocabulary.id(Control.END_CHANNEL):
                self._close_thought()
                return False
            self._feed(token, block.scores[index] if block.scores else None)
            if self.parts.stop_string is not None or (self._plan.one_call and self.parts.calls):
                self._finish(cut=False)
                return True
        if block.finish:
            self.tokens += [] if stop_token is None else [stop_token]
            self._end(stop_token)
        return True

    def finished(self, tally: Tally) -> Finished:
        assert self.reason
        return Finished(self.reason, tally, self.parts.stop_string)

    @property
    def _over_budget(self) -> bool:
        budget, parser = self._plan.options.thinking_budget, self._parser
        spent = budget is not None and self.thought_tokens >= budget
        return spent and parser.in_thought and parser.thinking and parser.between_characters

    def _close_thought(self) -> None:
        self._feed(self._vocabulary.id(Control.END_CHANNEL), None)
        self._parser.thinking = False  # A further thought is not shown, unless it is all the answer that there is.
        if len(self.tokens) >= self._plan.job.max_tokens:
            self._end(None)

    def _feed(self, token: int, score: Score | None) -> None:
        parser = self._parser
        if score and parser.in_answer and (piece := self._vocabulary.bytes_of(token)):
            top = [Logprob(self._piece(other), logprob) for other, logprob in score.top]
            self.parts.note(Logprob(piece, score.logprob, top))
        for fragment in parser.feed(token):
            self.parts.add(fragment)
        self.tokens.append(token)
        self.thought_tokens += parser.in_thought and parser.thinking

    def _end(self, stop_token: int | None) -> None:
        for fragment in self._parser.finish(stop_token):
            if not (self._plan.one_call and self.parts.calls):
                self.parts.add(fragment)
        self._finish(cut=stop_token is None)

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

    def _piece(self, token: int) -> bytes:
        return self._vocabulary.bytes_of(token) or self._vocabulary.piece(token).encode()
