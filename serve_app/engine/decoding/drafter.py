"""Choose each causal pass's draft: from the client's prediction, from the context, or from a canvas.

Every source is judged by what the model then writes, whether or not its draft was the one checked. So a source that
loses is dropped, and taken up again when it would win, at no cost. Only canvases cost passes, and they have a budget.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from serve_app.engine.decoding.context import ContextIndex
from serve_app.engine.decoding.costs import MAX_DRAFT, Costs
from serve_app.engine.decoding.matching import ALIGNED, Guess, agreement
from serve_app.jobs import DRAFT_SOURCES, DraftSource, Job

_MEMORY = 0.8  # the share of a record that outlasts a miss
# In passes of one token: what canvases may lose at first, and for each token written.
_FIRST_CREDIT = 10.0
_CREDIT_PER_TOKEN = 0.02
_MOST_CREDIT = 12  # canvas steps, so that a good stretch does not pay for a long bad one
_GOOD_SPEEDUP = 2  # Copying that is this fast needs no canvas.


@dataclass
class AcceptanceRecord:
    """How often a kind of draft has had the next token right."""

    hits: float
    misses: float = 1

    @property
    def acceptance(self) -> float:
        return self.hits / (self.hits + self.misses)

    def note(self, proposed: np.ndarray, written: list[int]) -> None:
        agreed = agreement(proposed[: len(written)].tolist(), written)
        self.hits += agreed
        if agreed < min(len(proposed), len(written)):
            self.hits = _MEMORY * self.hits
            self.misses = _MEMORY * self.misses + 1


# What is presumed before anything is measured, by source and by whether it is aligned with the reply.
_FIRST_HITS: dict[tuple[DraftSource, bool], float] = {
    **{("prediction", True): 40, ("canvas", True): 40, ("context", True): 3},
    **{("prediction", False): 0.5, ("canvas", False): 0.5, ("context", False): 0.3},
}


@dataclass(frozen=True)
class Proposal:
    source: DraftSource
    aligned: bool
    tokens: np.ndarray
    length: int  # that is worth checking
    speedup: float


class Drafter:
    def __init__(self, job: Job, tokens: list[int], costs: Costs) -> None:
        """`tokens` are the job's, and any that open its reply."""
        sources = job.sampling.draft_sources
        self._sources = DRAFT_SOURCES if sources is None else sources
        self._costs = costs
        self._records = {kind: AcceptanceRecord(hits) for kind, hits in _FIRST_HITS.items()}
        self._context = ContextIndex(tokens, len(job.tokens) + job.max_tokens) if "context" in self._sources else None
        self._prediction = Guess(job.prediction)
        self._canvas = Guess(())
        self._prediction.follow(job.tokens[len(job.tokens) - job.produced :])
        self._predicted = self._prediction.follow(tokens[len(job.tokens) :])
        self._credit = _FIRST_CREDIT
        self.best: Proposal | None = None
        self._weigh()

    def wants_canvas(self, room: int) -> bool:
        best = self.best
        cost = self._costs.canvas_step
        if best and (best.speedup >= _GOOD_SPEEDUP or (best.aligned and best.source != "context")):
            return False
        return "canvas" in self._sources and self._credit >= 2 * cost and room > 4 * cost

    def take_canvas(self, tokens: list[int], steps: int) -> None:
        self._credit -= steps * self._costs.canvas_step
        self._canvas = Guess(tokens)
        self._weigh()

    def follow(self, written: list[int], source: DraftSource | None, drafted: int) -> int:
        """Returns how many more tokens of the prediction have appeared."""
        for each in self._proposals:
            self._records[each.source, each.aligned].note(each.tokens, written)
        saved = len(written) - self._costs.of_checking(drafted) if source == "canvas" else 0
        most = max(_MOST_CREDIT * self._costs.canvas_step, _FIRST_CREDIT)
        self._credit = min(self._credit + saved + _CREDIT_PER_TOKEN * len(written), most)
        if self._context:
            self._context.extend(written)
        self._canvas.follow(written)
        predicted = self._predicted + self._prediction.follow(written)
        self._predicted = 0
        self._weigh()
        return predicted

    def _weigh(self) -> None:
        self._proposals = []
        for source, aligned, tokens in self._candidates():
            length, speedup = self._costs.best_length(len(tokens), self._records[source, aligned].acceptance)
            self._proposals.append(Proposal(source, aligned, tokens, length, speedup))
            if length and source == "prediction" and aligned:  # No other source is searched while this one holds.
                self.best = self._proposals[-1]
                return
        worthwhile = [each for each in self._proposals if each.length]
        self.best = max(worthwhile, key=lambda each: each.speedup, default=None)

    def _candidates(self) -> Iterator[tuple[DraftSource, bool, np.ndarray]]:
        guesses: dict[DraftSource, Guess] = {"prediction": self._prediction, "canvas": self._canvas}
        for source, guess in guesses.items():
            if source in self._sources and len(guess.rest):
                yield source, guess.is_aligned, guess.rest
        if self._context and self._context.matched:
            yield "context", self._context.matched >= ALIGNED, self._context.continuation(MAX_DRAFT)
