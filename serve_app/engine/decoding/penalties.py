"""`logit_bias` and the penalties, for every row of a draft at once."""

import numpy as np

from serve_app.blocks import Job
from serve_app.engine.model.step import Adjustments


class Penalties:
    """As in OpenAI's API, frequency and presence count the reply. As in transformers, repetition counts all."""

    def __init__(self, job: Job, vocabulary_size: int) -> None:
        self._sampling, self._counted = job.sampling, len(job.tokens) - job.produced
        self._biases = np.zeros(vocabulary_size, np.float32)
        for token, bias in job.sampling.logit_bias:
            self._biases[token] = bias
        self._counts = np.zeros(vocabulary_size, np.float32)
        self._in_prompt = np.zeros(vocabulary_size, bool)
        self._in_prompt[job.tokens[: self._counted]] = job.sampling.repetition_penalty != 1
        self._touched = self._in_prompt | (self._biases != 0)

    @classmethod
    def of(cls, job: Job, vocabulary_size: int) -> "Penalties | None":
        given = job.sampling
        any_set = given.logit_bias or given.frequency_penalty or given.presence_penalty or given.repetition_penalty != 1
        return cls(job, vocabulary_size) if any_set else None

    def along(self, tokens: list[int], draft: list[int]) -> Adjustments:
        """Each row counts the draft before it as written, since the row is used only if it was."""
        new, self._counted = tokens[self._counted :], len(tokens)
        np.add.at(self._counts, new, 1)
        self._touched[new + draft] = True
        touched, sampling = np.flatnonzero(self._touched), self._sampling
        counts = self._counts[touched] + np.cumsum(np.array([-1, *draft])[:, None] == touched, 0, np.float32)
        divisors = np.where((counts > 0) | self._in_prompt[touched], np.float32(sampling.repetition_penalty), 1)
        penalties = sampling.frequency_penalty * counts + np.float32(sampling.presence_penalty) * (counts > 0)
        return Adjustments(touched, self._biases[touched], divisors, penalties)
