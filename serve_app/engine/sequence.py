"""One job inside the engine: it joins the scheduler's request to its decoder, and sends its client the updates."""

import time
from collections.abc import Callable
from dataclasses import replace

from serve_app.blocks import Job, Prefill, Update
from serve_app.engine.decoding.decoder import Decoder, Progress
from serve_app.engine.scheduling.request import Request
from serve_app.errors import RequestError

Deliver = Callable[[Update | RequestError], None]


class Sequence:
    def __init__(self, job: Job, decoder: Decoder, deliver: Deliver) -> None:
        self.request, self.decoder, self.deliver = Request(job), decoder, deliver
        self._arrived = self._started = self._block_started = time.monotonic()
        self._cached_tokens: int | None = None
        self._prefill: Prefill | None = None
        self._blocks = 0

    def mark_scheduled(self, now: float) -> None:
        if self._cached_tokens is None:
            self._started, self._cached_tokens = now, self.request.encoded

    def mark_prefilled(self, at: float) -> None:
        if self._prefill is None:
            queued, prefilling = self._started - self._arrived, at - self._started
            self._prefill = Prefill(self._cached_tokens or 0, 1000 * queued, 1000 * prefilling)
            self._block_started = at

    def apply(self, progress: Progress) -> None:
        request = self.request
        request.ready = progress.deferred is None
        if request.ready:
            request.tokens.extend(self.decoder.tokens[len(request.tokens) :])
            request.lookahead = len(self.decoder.canvas or ())
        if progress.draft:
            self.deliver(progress.draft)
        if progress.block:
            started, self._block_started = self._block_started, time.monotonic()
            elapsed_ms, prefill = 1000 * (self._block_started - started), None if self._blocks else self._prefill
            self._blocks += 1
            self.deliver(replace(progress.block, elapsed_ms=elapsed_ms, prefill=prefill))
