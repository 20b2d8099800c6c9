"""One job inside the engine: its decoder, and the updates and timings that go back to its client."""

import time
from collections.abc import Callable

from serve_app.blocks import Block, Job, Prefill, Update
from serve_app.engine.decoding.decoder import Decoder, Prediction
from serve_app.engine.decoding.writer import OpenBlock
from serve_app.engine.scheduling.request import Request
from serve_app.errors import RequestError

Deliver = Callable[[Update | RequestError], None]


class Sequence:
    def __init__(self, job: Job, decoder: Decoder, deliver: Deliver) -> None:
        self.job, self.decoder, self.deliver = job, decoder, deliver
        self.request = Request(job, decoder.writer.tokens)
        self._arrived = self._block_started = time.monotonic()
        self._admitted: tuple[float, int] | None = None  # when, and with how many tokens cached
        self._prefill: Prefill | None = None
        self._blocks = 0

    def scheduled(self) -> None:
        self._admitted = self._admitted or (time.monotonic(), self.request.encoded)

    def update(self, prediction: Prediction, prefilled_at: float) -> None:
        if self._prefill is None and self._admitted:
            admitted, cached_tokens = self._admitted
            self._prefill = Prefill(cached_tokens, 1000 * (admitted - self._arrived), 1000 * (prefilled_at - admitted))
            self._block_started = prefilled_at
        draft, whole = self.decoder.update(prediction)
        if draft:
            self.deliver(draft)
        if whole:
            self.deliver(self.take_block())

    def take_block(self) -> Block:
        writer = self.decoder.writer
        whole, writer.block = writer.block, OpenBlock()
        started, self._block_started = self._block_started, time.monotonic()
        self._blocks += 1
        return Block(
            whole.tokens,
            whole.steps,
            whole.converged,
            elapsed_ms=1000 * (self._block_started - started),
            finish=writer.finish,
            prefill=self._prefill if self._blocks == 1 else None,
            repairs=whole.repairs,
            scores=None if self.job.top_logprobs is None else whole.scores,
        )
