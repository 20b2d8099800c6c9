"""One turn of the model: a job, run again if its answer is empty or invalid, and continued after a closed thought."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from serve_app.errors import InvalidOutput
from serve_app.events import (
    Called,
    CausalPass,
    Checked,
    Closed,
    Delta,
    Drafted,
    Event,
    GenerationStats,
    Started,
    Waiting,
)
from serve_app.generation.job_stream import Backend, JobStream, continued
from serve_app.generation.plan import Plan, Planner
from serve_app.generation.reader import Reader
from serve_app.jobs import Block, CanvasDraft, DraftCheck, Job, Update
from serve_app.settings.schema import Settings

logger = logging.getLogger(__name__)

# Prompts that ask for a bare short answer often come back empty at full width, and seldom at a half or a quarter.
_MAX_RETRIES = 2
_SEED_STRIDE = 1_000_003  # keeps a retry's seed apart from those of other choices


class TurnRunner:
    def __init__(
        self, plan: Plan, planner: Planner, backend: Backend, settings: Settings, stats: GenerationStats
    ) -> None:
        self._plan = plan
        self._backend = backend
        self._settings = settings
        self._stats = stats
        self._vocabulary = planner.vocabulary
        self._width = plan.job.sampling.canvas_length or planner.model_info.canvas_length
        self._reader = Reader(plan, self._vocabulary)
        self._pad_token = planner.model_info.pad_token
        self._held: list[Event] = []
        self._has_spoken = False
        self._counted = 0  # of the completion tokens in the stats
        self._retries = 0
        self._blocks = 0

    async def events(self) -> AsyncGenerator[Event, None]:
        self._stats.prompt_tokens += len(self._plan.job.tokens)
        self._stats.prediction_tokens += len(self._plan.job.prediction)
        self._stream = self._start(self._plan.job)
        try:
            update = await self._stream.next(self._settings.keep_alive_s)
            events: list[Event] = [Started(len(self._plan.job.tokens))]
            if update:
                events += await self._take(update)
            while True:
                for event in events:
                    yield event
                    heard_at = time.monotonic()
                if self._reader.reason is not None:
                    break
                update = await self._stream.next(heard_at + self._settings.keep_alive_s - time.monotonic())
                events = await self._take(update) if update else [Waiting()]
        finally:
            self._stream.close()
            self._settle()
        self._stats.finish_reason = self._reader.reason
        yield self._reader.finished(self._stats)

    def _start(self, job: Job) -> JobStream:
        return JobStream(self._backend, job, self._plan.session, self._settings, self._stats)

    async def _take(self, update: Update) -> list[Event]:
        if isinstance(update, Block):
            return await self._read(update)
        if isinstance(update, CanvasDraft):
            return [self._drafted(update)]
        return []

    async def _read(self, block: Block) -> list[Event]:
        self._count(block)
        is_first = not self._reader.tokens
        if self._reader.is_slow_to_read(block):
            uninterrupted, events, miss = await asyncio.to_thread(self._parse, block)
        else:
            uninterrupted, events, miss = self._parse(block)
        self._count_tokens()
        passes: list[Event] = []
        if block.checks:
            passes.append(Checked([self._pass(check) for check in block.checks]))
        job = self._plan.job
        may_retry = self._retries < _MAX_RETRIES and not self._has_spoken
        if miss:
            if not may_retry or (job.sampling.decoding == "causal" and not job.sampling.temperature):
                if self._retries:
                    miss += f", in {self._retries + 1} tries"
                raise InvalidOutput(f"{miss}.")
            return self._retry(None)
        is_empty = is_first and self._reader.reason == "end" and not any(map(_says_something, events))
        if is_empty and may_retry and _is_free_diffusion(job):
            narrower = self._width // 2 ** (self._retries + 1)
            return self._retry(max(narrower, 1))
        if not uninterrupted and self._reader.reason is None:
            self._replace_job(continued(job, self._reader.tokens))
        self._held += events
        if self._plan.holds_reply and self._reader.reason is None:
            return passes
        events = self._held
        self._held = []
        self._has_spoken |= bool(events)
        return passes + events

    def _parse(self, block: Block) -> tuple[bool, list[Event], str | None]:
        uninterrupted = self._reader.read(block)
        events = self._reader.take()
        return uninterrupted, events, self._miss_in(events)

    def _miss_in(self, events: list[Event]) -> str | None:
        if (output_spec := self._plan.output_spec) is None:
            return None
        misses = [output_spec.miss_in_call(event.call) for event in events if isinstance(event, Called)]
        if self._reader.reason == "end":
            texts = [event.text for event in events if isinstance(event, Closed) and event.kind == "text"]
            misses.append(output_spec.miss_in_answer("".join(texts)))
        return next(filter(None, misses), None)

    def _replace_job(self, job: Job) -> None:
        self._stream.close()
        self._stream = self._start(job)

    def _retry(self, first_canvas_length: int | None) -> list[Event]:
        self._retries += 1
        job = self._plan.job.with_sampling(seed=(self._plan.job.sampling.seed or 0) + _SEED_STRIDE)
        self._plan = replace(self._plan, job=replace(job, first_canvas_length=first_canvas_length))
        self._reader = Reader(self._plan, self._vocabulary)
        self._held = []
        self._count_tokens()
        self._replace_job(self._plan.job)
        return []

    def _count_tokens(self) -> None:
        """Padding is no part of a reply, unless the client asked for every position."""
        job = self._plan.job
        tokens = self._reader.tokens
        wants_every_position = job.sampling.ignore_eos or job.sampling.read_only or self._plan.options.lists_every_token
        has_padding = job.sampling.decoding == "diffusion" and not wants_every_position
        count = len(tokens)
        if has_padding:
            count -= tokens.count(self._pad_token)
        self._stats.completion_tokens += count - self._counted
        self._counted = count

    def _count(self, block: Block) -> None:
        self._stats.count(block)
        if block.prefill and not self._blocks:
            self._stats.cached_tokens += block.prefill.cached_tokens
        if not block.causal:
            self._stats.block_steps.append(block.steps)
        self._blocks += 1

    def _drafted(self, draft: CanvasDraft) -> Drafted:
        pieces = list(map(self._text, draft.tokens))
        return Drafted(self._blocks, draft.step, pieces, draft.confidence, draft.accepted)

    def _pass(self, check: DraftCheck) -> CausalPass:
        return CausalPass(check.source, list(map(self._text, check.draft)), check.kept, self._text(check.written))

    def _text(self, token: int) -> str:
        return self._vocabulary.bytes_of(token).decode(errors="replace")

    def _settle(self) -> None:
        self._stats.reasoning_tokens += self._reader.thought_tokens
        self._stats.failed_calls += self._reader.failed_calls
        self._stats.retries += self._retries
        if self._settings.log_raw_text:
            spell = self._vocabulary.spell
            logger.info("prompt=%r output=%r", spell(self._plan.job.tokens), spell(self._reader.tokens))


def _is_free_diffusion(job: Job) -> bool:
    """Any other reply is what its client wants to measure, or would come out the same at another width."""
    return (
        job.sampling.decoding == "diffusion"
        and not (job.sampling.seed_canvas or job.sampling.read_only)
        and job.sampling.prompt_logprobs is None
    )


def _says_something(event: Event) -> bool:
    return isinstance(event, Called) or (isinstance(event, Delta) and bool(event.text.strip()))
