"""Answer questions about one state with probabilities. Each question is a branch of one job, with its own canvas."""

import hashlib
from array import array
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from serve_app.conversation import Caller
from serve_app.events import GenerationStats
from serve_app.gemma.prompt.decisions import Content, Question, question_section, state_section
from serve_app.gemma.prompt.render import Prompt
from serve_app.gemma.vocabulary import Control
from serve_app.generation.job_stream import Backend, JobStream
from serve_app.generation.plan import Planner, session_name
from serve_app.jobs import Block, Branch, Job, SamplingParams, SeedCanvas, TokenScore
from serve_app.settings.schema import Settings

_CANVAS_WIDTH = 16


@dataclass(frozen=True)
class Verdict:
    probabilities: list[float]  # of the options, summing to 1
    label_mass: float  # the probability of all the labels together. If it is low, the model did not answer.

    @classmethod
    def of(cls, score: TokenScore) -> "Verdict":
        logprobs = np.array([logprob for _, logprob in score.top])
        total = np.logaddexp.reduce(logprobs)
        return cls(np.exp(logprobs - total).tolist(), min(float(np.exp(total)), 1))

    @property
    def confidence(self) -> float:
        return max(self.probabilities) * self.label_mass


class Decider:
    def __init__(self, planner: Planner, backend: Backend, settings: Settings) -> None:
        self._planner = planner
        self._backend = backend
        self._settings = settings

    async def decide(
        self, state: Content, questions: Sequence[Question], caller: Caller, stats: GenerationStats
    ) -> list[Verdict]:
        prompt, ends = await self._planner.encode([state_section(state), *map(question_section, questions)])
        shared = prompt.tokens[: ends[0]]
        spans = zip(questions, pairwise(ends), strict=True)
        job = Job(
            shared,
            len(questions),
            SamplingParams(seed=0),
            images=tuple(placed for placed in prompt.images if placed.start < len(shared)),
            branches=tuple(self._branch(question, prompt, len(shared), *span) for question, span in spans),
        )
        job = caller.as_own(job)
        stats.prompt_tokens += len(prompt.tokens)
        with closing(JobStream(self._backend, job, session_name(caller, shared), self._settings, stats)) as stream:
            while not isinstance(block := await stream.next(None), Block):
                pass
        stats.count(block)
        stats.completion_tokens += len(block.tokens)
        if block.prefill:
            stats.cached_tokens += block.prefill.cached_tokens
        return list(map(Verdict.of, block.scores or ()))

    def _branch(self, question: Question, prompt: Prompt, shared: int, start: int, end: int) -> Branch:
        """`prompt` has the state, `shared` tokens long, and then all the questions in a row."""
        model_info = self._planner.model_info
        vocabulary = self._planner.vocabulary
        tokens = prompt.tokens[start:end]
        self._planner.require_room(shared + len(tokens))
        # The noise depends on nothing but this question and its state, so no other question can change the answer.
        digest = hashlib.sha256(array("i", prompt.tokens[:shared] + tokens)).digest()
        canvas = (int.from_bytes(digest) % model_info.vocabulary_size, vocabulary.id(Control.END_TURN))
        canvas_tokens = (canvas + (model_info.pad_token,) * _CANVAS_WIDTH)[
            : min(_CANVAS_WIDTH, model_info.canvas_length)
        ]
        own = (placed for placed in prompt.images if start <= placed.start < end)
        return Branch(
            tokens,
            SeedCanvas(canvas_tokens),
            tuple(vocabulary.encode([label])[0] for label in question.labels),
            tuple(replace(placed, start=placed.start - start + shared) for placed in own),
        )
