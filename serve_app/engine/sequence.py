"""One job inside the engine: it joins the scheduler's request to its decoder, and sends its client the updates."""

import time
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from serve_app.engine.decoding.decoder import Decoder, Progress
from serve_app.engine.decoding.scoring import PromptScorer
from serve_app.engine.decoding.widths import WidthByLoad
from serve_app.engine.model.step import CanvasInput, TokenInput
from serve_app.engine.scheduling.request import Request
from serve_app.errors import RequestError
from serve_app.jobs import Job, Prefill, Update

Deliver = Callable[[Update | RequestError], None]


class Sequence:
    def __init__(self, job: Job, decoder: Decoder, deliver: Deliver, scorer: PromptScorer | None = None) -> None:
        self.request = Request(job)
        self.decoder = decoder
        self.deliver = deliver
        self._scorer = scorer
        self.request.wanted_row = scorer.next_row if scorer else None
        self._arrived = self._started = self._block_started = time.monotonic()
        self._cached_tokens: int | None = None
        self._prefill: Prefill | None = None
        self._blocks = 0

    def mark_scheduled(self, now: float) -> None:
        if self._cached_tokens is None:
            self._started = now
            self._cached_tokens = self.request.encoded

    def mark_prefilled(self, at: float) -> None:
        if self._prefill is None:
            queued = self._started - self._arrived
            prefilling = at - self._started
            self._prefill = Prefill(self._cached_tokens or 0, 1000 * queued, 1000 * prefilling)
            self._block_started = at

    def score(self, hidden: Tensor) -> None:
        """The rows that the last pass has encoded."""
        assert self._scorer
        self._scorer.take(hidden, self.request.encoded)
        self.request.wanted_row = self._scorer.next_row

    def follow(self, policy: WidthByLoad) -> None:
        if self.decoder.follow(policy):
            self._note_next_step()

    def apply(self, progress: Progress) -> None:
        request = self.request
        request.ready = progress.deferred is None
        if request.ready:
            request.tokens.extend(self.decoder.tokens_from(len(request.tokens)))
            self._note_next_step()
        if progress.draft:
            self.deliver(progress.draft)
        if progress.block:
            started = self._block_started
            self._block_started = time.monotonic()
            block = replace(progress.block, elapsed_ms=1000 * (self._block_started - started))
            if not self._blocks:
                block = replace(block, prefill=self._prefill)
                if self._scorer:
                    block = replace(block, prompt_scores=self._scorer.scores)
            self._blocks += 1
            self.deliver(block)

    def _note_next_step(self) -> None:
        step = self.decoder.next_input
        self.request.lookahead = len(step) if isinstance(step, CanvasInput) else 0
        self.request.draft_length = len(step.draft) if isinstance(step, TokenInput) else 0
