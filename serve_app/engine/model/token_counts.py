"""What `logit_bias` and the penalties need to know of each token. It stays on the device, and gets only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from serve_app.engine.kernels.causal_sampler import BIASES, COUNTS, IN_PROMPT
from serve_app.engine.model.transfer import upload
from serve_app.jobs import Job


class TokenCounts:
    """One request's side of it."""

    def __init__(self, job: Job, tokens: list[int]) -> None:
        """`tokens` is the list to which its reply is being added."""
        self.tokens = tokens
        self.prompt_length = len(job.tokens) - job.produced
        self.in_prompt = np.empty(0, np.int64)
        if job.sampling.repetition_penalty != 1:  # No other penalty looks at the prompt.
            self.in_prompt = np.unique(np.array(job.tokens[: self.prompt_length], np.int64))
        biases = dict(job.sampling.logit_bias)
        self.biased = np.array(list(biases), np.int64)
        self.biases = np.array(list(biases.values()), np.float32)

    @classmethod
    def of(cls, job: Job, tokens: list[int]) -> "TokenCounts | None":
        given = job.sampling
        any_set = given.logit_bias or given.frequency_penalty or given.presence_penalty or given.repetition_penalty != 1
        if not any_set:
            return None
        return cls(job, tokens)


@dataclass
class _Slot:
    index: int
    counted: int  # of the request's tokens


class TokenCountTable:
    """A slot for each request of a batch. One that has lost its slot to another is counted again from the start."""

    def __init__(self, slots: int, vocabulary_size: int, device: torch.device) -> None:
        self.table = torch.empty(slots, 2, vocabulary_size, dtype=torch.float32, device=device)
        self._slots: dict[TokenCounts, _Slot] = {}

    def update(self, token_counts: Sequence[TokenCounts]) -> dict[TokenCounts, int]:
        """Returns the slot of each."""
        places: list[np.ndarray] = []
        for counts in token_counts:
            slot = self._slots.get(counts) or self._open(counts, in_use=token_counts)
            counts_start = slot.index * self.table.stride(0) + COUNTS * self.table.stride(1)
            if new := counts.tokens[slot.counted :]:
                places.append(np.array(new) + counts_start)
        if places:
            written = upload(np.concatenate(places), self.table.device)
            self.table.view(-1).index_add_(0, written, self.table.new_ones(len(written)))
        for counts in token_counts:
            self._slots[counts].counted = len(counts.tokens)
        return {counts: self._slots[counts].index for counts in token_counts}

    def _open(self, counts: TokenCounts, in_use: Sequence[TokenCounts]) -> _Slot:
        if len(self._slots) == len(self.table):
            del self._slots[next(each for each in self._slots if each not in in_use)]
        index = min(set(range(len(self.table))) - {slot.index for slot in self._slots.values()})
        own = self.table[index].zero_()
        device = self.table.device
        own[COUNTS].index_fill_(0, upload(counts.in_prompt, device), IN_PROMPT)
        own[BIASES].index_copy_(0, upload(counts.biased, device), upload(counts.biases, device))
        self._slots[counts] = _Slot(index, counts.prompt_length)
        return self._slots[counts]
