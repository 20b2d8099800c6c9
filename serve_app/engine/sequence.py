"""One job's progress through the engine."""

import secrets
import time
from collections.abc import Callable

from serve_app.blocks import Block, Job, Prefill, Update
from serve_app.engine.decoding.canvas import Canvas, DenoisingConfig, Noise
from serve_app.engine.decoding.writer import OpenBlock, Writer
from serve_app.engine.model.kv_cache import KVCache, Snapshot
from serve_app.engine.scheduling.prefix_cache import Key, prefix_keys
from serve_app.errors import RequestError

Deliver = Callable[[Update | RequestError], None]


class Sequence:
    def __init__(self, job: Job, denoising: DenoisingConfig, writer: Writer, deliver: Deliver) -> None:
        self.job, self.writer, self.deliver = job, writer, deliver
        self.capacity = len(job.tokens) + job.max_tokens
        self.branch_keys: list[Key] = list(prefix_keys(job, job.branch_points))
        self.canvas: Canvas | None = None
        self.cache: KVCache | None = None
        self.encoded = 0  # how many of its tokens the cache has read
        self.snapshot: Snapshot | None = None  # its latest, whether found in the prefix cache or made here
        self._denoising = denoising
        self._seed = secrets.randbits(63) if job.sampling.seed is None else job.sampling.seed
        self._arrived = self._admitted = self._block_started = time.monotonic()
        self._cached_tokens = 0
        self._prefill: Prefill | None = None
        self._blocks = 0

    @property
    def unencoded(self) -> int:
        return len(self.writer.tokens) - self.encoded

    @property
    def prefilling(self) -> bool:
        return self.encoded < len(self.job.tokens)

    def start_from(self, snapshot: Snapshot | None) -> None:
        self.cache, self.snapshot = None, snapshot
        self.encoded = snapshot.length if snapshot else 0
        if self._prefill is None:
            self._admitted, self._cached_tokens = time.monotonic(), self.encoded

    def release(self) -> None:
        """Free its memory. If it runs again, it reads its tokens again and goes on with the same canvas."""
        self.cache = self.snapshot = None
        self.encoded = 0

    def prompt_was_read(self, at: float) -> None:
        if self._prefill is None:
            queued, reading = self._admitted - self._arrived, at - self._admitted
            self._prefill = Prefill(self._cached_tokens, 1000 * queued, 1000 * reading)
            self._block_started = at

    def open_canvas(self, vocabulary_size: int) -> Canvas:
        if self.canvas is None:
            first = self.job.first_canvas_length if self._blocks == 0 else None
            noise = Noise(self._seed, len(self.writer.tokens), first or self._denoising.canvas_length, vocabulary_size)
            self.canvas = Canvas(self._denoising, noise)
        return self.canvas

    def take_block(self) -> Block:
        whole, self.writer.block = self.writer.block, OpenBlock()
        started, self._block_started = self._block_started, time.monotonic()
        self._blocks += 1
        return Block(
            whole.tokens,
            whole.steps,
            whole.converged,
            elapsed_ms=1000 * (self._block_started - started),
            finish=self.writer.finish,
            prefill=self._prefill if self._blocks == 1 else None,
            repairs=whole.repairs,
            scores=None if self.job.top_logprobs is None else whole.scores,
        )
