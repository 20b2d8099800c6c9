"""The causal likelihood of a prompt's own tokens, taken from each chunk as it is prefilled."""

import numpy as np
from torch import Tensor

from serve_app.engine.decoding.canvas import require_finite
from serve_app.engine.model.head import Head
from serve_app.jobs import Job, PackedScores


class PromptScorer:
    def __init__(self, job: Job, head: Head) -> None:
        self.scores = PackedScores()  # Row n scores token n + 1.
        self._job = job
        self._head = head

    @property
    def next_row(self) -> int | None:
        is_done = len(self.scores) >= len(self._job.tokens) - 1
        return None if is_done else len(self.scores)

    def take(self, hidden: Tensor, end: int) -> None:
        """`hidden` has the rows before position `end`. After a preemption some of them have been seen before."""
        job = self._job
        start = end - len(hidden)
        tokens = job.tokens[len(self.scores) + 1 : end + 1]
        rows = hidden[len(self.scores) - start :][: len(tokens)]
        scores = self._head.scores(rows, tokens, job.sampling.prompt_logprobs or 0)
        require_finite(np.array([each.logprob for each in scores]))
        self.scores.extend(scores)
