"""The engine without its thread: add jobs, and call `step` until they are done. A step is schedule, run, update."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from serve_app.blocks import Job, Load
from serve_app.engine.decoding.causal import CausalDecoder
from serve_app.engine.decoding.costs import Costs
from serve_app.engine.decoding.decoder import Decoder, Progress
from serve_app.engine.decoding.diffusion import DiffusionDecoder
from serve_app.engine.decoding.scoring import PromptScorer
from serve_app.engine.decoding.writer import Writer
from serve_app.engine.loading.loader import LoadedModel
from serve_app.engine.model.head import Head
from serve_app.engine.runner import ModelRunner
from serve_app.engine.scheduling.output import SchedulerOutput
from serve_app.engine.scheduling.request import Request
from serve_app.engine.scheduling.scheduler import Scheduler
from serve_app.engine.sequence import Deliver, Sequence
from serve_app.errors import ContextOverflow, GenerationFailed, RequestError, Unavailable

if TYPE_CHECKING:
    from serve_app.engine.decoding.grammar import Grammars

logger = logging.getLogger(__name__)

# Most deferred work is over within this time, and its request would otherwise miss a whole step.
_DEFERRED_WAIT_S = 0.002


class Core:
    def __init__(self, model: LoadedModel, scheduler: Scheduler, runner: ModelRunner) -> None:
        self.model, self.scheduler, self.runner = model, scheduler, runner
        self.costs = Costs()
        self._sequences: dict[Request, Sequence] = {}
        self._workers = ThreadPoolExecutor(scheduler.limits.batch_size, thread_name_prefix="decoder")
        self._deferred: dict[Future[Progress], Sequence] = {}
        self._batch_size = 0
        self._grammars: Grammars | None = None
        self._grammars_lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    @property
    def load(self) -> Load:
        pool, page_bytes = self.scheduler.kv.pool, self.runner.cache.layout.page_bytes
        counts = len(self.scheduler.running), len(self.scheduler.waiting), self._batch_size
        sizes = pool.in_use * page_bytes, pool.cached_only * page_bytes, pool.size * page_bytes
        return Load(*counts, *sizes, preemptions=self.scheduler.preemptions)

    def capacity(self, widest_image: int = 0) -> int:
        """The most tokens, prompt and reply together, that fit when a request has the cache to itself."""
        fitting = self.scheduler.kv.capacity(self.model.denoising.canvas_length, widest_image)
        return min(fitting, self.model.weights.context_length)

    def grammars(self) -> "Grammars":
        """Building their tokenizer takes seconds, so a server calls this while it warms up."""
        from serve_app.engine.decoding.grammar import Grammars  # needs llguidance, which the tools do without

        model = self.model
        assert model.tokenizer_file
        with self._grammars_lock:
            if self._grammars is None:
                self._grammars = Grammars(
                    model.tokenizer_file, len(model.weights.embedding), model.denoising.stop_tokens
                )
        return self._grammars

    def prepare(self, job: Job, deliver: Deliver) -> Sequence:
        """Safe on any thread, and slow for a new grammar."""
        if job.adapter is not None and job.adapter not in self.model.weights.adapters:
            raise Unavailable(f"This replica has no adapter {job.adapter!r}.", "model")
        capacity = self.capacity(max((placed.image.token_count for placed in job.images), default=0))
        if len(job.tokens) >= capacity:
            raise ContextOverflow.of(len(job.tokens), max(capacity - 1, 0))
        seed = secrets.randbits(63) if job.sampling.seed is None else job.sampling.seed
        max_tokens = min(job.max_tokens, capacity - len(job.tokens))
        job = replace(job, max_tokens=max_tokens, sampling=replace(job.sampling, seed=seed))
        head = Head(self.model.weights)
        scorer = None if job.prompt_logprobs is None else PromptScorer(job, head)
        return Sequence(job, self._decoder_for(job, head), deliver, scorer)

    def _decoder_for(self, job: Job, head: Head) -> Decoder:
        config, vocabulary_size = self.model.denoising.for_job(job), len(self.model.weights.embedding)
        reply_so_far = job.tokens[len(job.tokens) - job.produced :]
        matcher = self.grammars().matcher(job.constraint, reply_so_far) if job.constraint else None
        writer = Writer(job, config, head, matcher)
        if job.decoding == "causal":
            return CausalDecoder(job, config, writer, vocabulary_size, self.costs)
        return DiffusionDecoder(job, config, writer, vocabulary_size)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request] = sequence
        self.scheduler.add(sequence.request)
        self._apply(sequence, sequence.decoder.start)

    def remove(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.request, None)
        self.scheduler.remove(sequence.request)

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)

    @torch.inference_mode()
    def step(self) -> None:
        """Raises only if the device is beyond use."""
        self._collect_deferred()
        scheduled = self.scheduler.schedule()
        self._batch_size, started = len(scheduled.requests), time.monotonic()
        if not scheduled.requests:
            wait(self._deferred, _DEFERRED_WAIT_S, FIRST_COMPLETED)
            return
        for item in scheduled.requests:
            self._sequences[item.request].mark_scheduled(started)
        predicting = [item for item in scheduled.requests if item.predict]
        inputs = {item.request: self._sequences[item.request].decoder.next_input for item in predicting}
        try:
            outputs, prompt_rows = self.runner.run(scheduled, inputs)
        except Exception as error:
            self._recover(scheduled, error)
            return
        self.scheduler.advance(scheduled)
        for request, hidden in prompt_rows.items():
            self._score(self._sequences[request], hidden)
        elapsed, earlier = time.monotonic() - started, set(self._deferred)
        for item in (item for item in predicting if item.request in self._sequences):
            sequence = self._sequences[item.request]
            # A prompt's last chunk shares its pass with the first step.
            step_rows = item.request.lookahead or item.draft + 1
            sequence.mark_prefilled(started + elapsed * item.encode / (item.encode + step_rows))
            self._apply(sequence, partial(sequence.decoder.update, outputs[item.request]))
        wait(self._deferred.keys() - earlier, _DEFERRED_WAIT_S)
        self._collect_deferred()

    def _score(self, sequence: Sequence, hidden: Tensor) -> None:
        try:
            sequence.score(hidden)
        except Exception as error:
            self._fail(sequence, error)

    def _apply(self, sequence: Sequence, make_progress: Callable[[], Progress]) -> None:
        try:
            progress = make_progress()
        except Exception as error:
            self._fail(sequence, error)
            return
        sequence.apply(progress)
        if progress.deferred:
            self._deferred[self._workers.submit(torch.inference_mode()(progress.deferred))] = sequence
        elif progress.block and progress.block.finish:
            self.remove(sequence)
        else:
            self.scheduler.keep_draft(sequence.request, progress.kept)

    def _collect_deferred(self) -> None:
        for future in [future for future in self._deferred if future.done()]:
            sequence = self._deferred.pop(future)
            if sequence.request in self._sequences:  # Its client may have left meanwhile.
                self._apply(sequence, future.result)

    def _recover(self, failed: SchedulerOutput, error: Exception) -> None:
        if self.model.weights.device.type == "cuda":
            torch.cuda.synchronize()  # After a fault in a kernel every call fails, and this one ends the engine.
        first = self._sequences[failed.requests[0].request]
        if _is_out_of_memory(error):
            names = " ".join(f"id={item.request.id}" for item in failed.requests)
            logger.warning("A step of %d requests ran out of memory: %s", len(failed.requests), names)
            if not self.scheduler.relieve(failed):
                self._fail(first, GenerationFailed("The request does not fit in memory, even alone."))
        elif len(failed.requests) > 1:
            self.scheduler.isolate(failed)
        else:
            self._fail(first, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("id=%s failed in the engine", sequence.request.id, exc_info=error)
            error = GenerationFailed(f"Generation failed with {type(error).__name__}. The server's log has more.")
        else:
            logger.warning("id=%s ended in the engine with %s.", sequence.request.id, type(error).__name__)
        self.remove(sequence)
        sequence.deliver(error)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
