"""The engine without its thread: add jobs, and call `step` until they are done.

A step is schedule, launch, read, update. Where the next pass does not depend on the host, it is launched before this
one is read, so the device never waits for Python.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from serve_app.engine.decoders import Decoders
from serve_app.engine.decoding.costs import Costs
from serve_app.engine.decoding.decoder import Progress
from serve_app.engine.decoding.scoring import PromptScorer
from serve_app.engine.decoding.widths import WidthByLoad
from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.loading.loader import LoadedModel
from serve_app.engine.model.head import Head
from serve_app.engine.model.step import StepInput, TokenInput
from serve_app.engine.options import PASS_CANVASES, canvases_in_a_pass
from serve_app.engine.results import PassResults
from serve_app.engine.runner import ModelRunner
from serve_app.engine.scheduling.output import SchedulerOutput
from serve_app.engine.scheduling.request import Request, awaiting_a_token, sitting_out
from serve_app.engine.scheduling.scheduler import Scheduler
from serve_app.engine.sequence import Deliver, Sequence
from serve_app.errors import ContextOverflow, GenerationFailed, RequestError, Unavailable
from serve_app.jobs import Job, Load

logger = logging.getLogger(__name__)

# Most deferred work is over within this time, and its request would otherwise miss a whole step.
_DEFERRED_WAIT_S = 0.002
_SEED_BITS = 63


@dataclass(frozen=True)
class _Pass:
    scheduled: SchedulerOutput
    inputs: Mapping[Request, StepInput]
    results: PassResults
    launched_at: float


class Core:
    def __init__(
        self,
        model: LoadedModel,
        scheduler: Scheduler,
        runner: ModelRunner,
        tuning: dict[str, object] | None = None,
        widths: WidthByLoad | None = None,
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.runner = runner
        self.tuning = tuning  # what it found, for `/server_info`
        self.costs = Costs()
        self.decoders = Decoders(model)
        self.discarded_steps = 0  # that were launched ahead, and then not needed
        self._widths = widths
        self._sequences: dict[Request, Sequence] = {}
        # Each may run the head, so more would need more memory.
        self._workers = ThreadPoolExecutor(canvases_in_a_pass(scheduler.limits.batch_size), "decoder")
        self._deferred: dict[Future[Progress], Sequence] = {}
        self._batch_size = 0
        self._ahead: _Pass | None = None  # launched, and not yet read
        self._last_read = 0.0
        self._has_failed_ahead = False

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    @property
    def has_pass_ahead(self) -> bool:
        return self._ahead is not None

    @property
    def load(self) -> Load:
        pool = self.scheduler.kv.pool
        page_bytes = self.runner.cache.layout.page_bytes
        counts = len(self.scheduler.running), len(self.scheduler.waiting), self._batch_size
        sizes = pool.in_use * page_bytes, pool.cached_only * page_bytes, pool.size * page_bytes
        return Load(*counts, *sizes, preemptions=self.scheduler.preemptions)

    def capacity(self, widest_image: int = 0) -> int:
        """The most tokens, prompt and reply together, that fit when a request has the cache to itself."""
        fitting = self.scheduler.kv.capacity(self.model.denoising.canvas_length, widest_image)
        return min(fitting, self.model.weights.context_length)

    def prepare(self, job: Job, deliver: Deliver) -> Sequence:
        """Safe on any thread, and slow for a new grammar."""
        capacity = self.capacity(max((placed.image.token_count for placed in job.images), default=0))
        if len(job.tokens) >= capacity:
            raise ContextOverflow.of(len(job.tokens), max(capacity - 1, 0))
        seed = job.sampling.seed
        if seed is None:
            seed = secrets.randbits(_SEED_BITS)
        max_tokens = min(job.max_tokens, capacity - len(job.tokens))
        job = replace(job, max_tokens=max_tokens).with_sampling(seed=seed)
        scorer = None
        if job.sampling.prompt_logprobs is not None:
            scorer = PromptScorer(job, Head(self.model.weights))
        return Sequence(job, self.decoders.for_job(job, self.costs), deliver, scorer)

    def add(self, sequence: Sequence) -> None:
        adapter = sequence.request.adapter
        if adapter is not None and adapter not in self.model.weights.adapters.keys:
            self._fail(sequence, Unavailable(f"This replica has no adapter {adapter!r}.", "model"))
            return
        self._sequences[sequence.request] = sequence
        self.scheduler.add(sequence.request)
        self._apply(sequence, sequence.decoder.start)

    def remove(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.request, None)
        self.scheduler.remove(sequence.request)
        self._discard_ahead(sequence.request)

    @torch.inference_mode()
    def install_adapter(self, key: str, updates: list[LowRank], spared: Collection[str]) -> bool:
        """False while every place is spared, or is used by a request."""
        weights = self.model.weights
        if key in weights.adapters.keys:
            return True
        in_use = {request.adapter for request in self._sequences}
        place = weights.adapters.free_place(in_use.union(spared))
        if place is None:
            return False
        with weights.ranks.ordering("install_adapter", place, key, updates):
            weights.adapters.install(place, key, updates)
        return True

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        self.runner.graphs = None

    @torch.inference_mode()
    def step(self) -> None:
        """Reads one pass. Raises only if the device is beyond use."""
        self._collect_deferred()
        current = self._ahead or self._launch_next()
        self._ahead = None
        if current is None:
            return
        self._batch_size = len(current.scheduled.requests)
        if self.runner.is_asynchronous:
            self._ahead = self._launch_ahead(current)
        earlier = set(self._deferred)
        self._update(current)
        if newly_deferred := self._deferred.keys() - earlier:
            wait(newly_deferred, _DEFERRED_WAIT_S)
        self._collect_deferred()

    def _launch_next(self) -> _Pass | None:
        scheduled = self._schedule(in_flight=())
        self._batch_size = len(scheduled.requests)
        if not scheduled.requests:
            wait(self._deferred, _DEFERRED_WAIT_S, FIRST_COMPLETED)
            return None
        try:
            launched = self._launch(scheduled, {})
        except Exception as error:
            self._recover(scheduled, error)
            return None
        self.scheduler.advance(scheduled)
        return launched

    def _launch_ahead(self, current: _Pass) -> _Pass | None:
        if self._deferred or self.scheduler.is_isolating or current.results.prompt_rows:
            return None
        steps = launched = None
        with self._left_for_later():
            steps = self._steps_after(current)
        if steps is None:
            return None
        drawing = [request for request, step in steps.items() if isinstance(step, TokenInput)]
        waiting = [request for request in current.results.pending if request not in steps]
        with awaiting_a_token(drawing), sitting_out(waiting):
            scheduled = self._schedule(in_flight=current.results.pending)
            if not scheduled.requests:
                return None
            with self._left_for_later():
                launched = self._launch(scheduled, steps)
            if launched:
                self.scheduler.advance(scheduled)
        return launched

    def _schedule(self, in_flight: Collection[Request]) -> SchedulerOutput:
        return self.scheduler.schedule(partial(self._follow_the_load, in_flight))

    def _follow_the_load(self, in_flight: Collection[Request]) -> None:
        if self._widths is None:
            return
        running = self.scheduler.running
        self._widths.observe(len(running))
        for request in running:
            if request.ready and request not in in_flight:
                self._sequences[request].follow(self._widths)

    @contextmanager
    def _left_for_later(self) -> Iterator[None]:
        """The same pass comes up again with nothing running. If it works then, only this log shows the lost speed."""
        try:
            yield
        except Exception:
            if not self._has_failed_ahead:
                logger.warning("A pass could not be queued ahead. This is logged once.", exc_info=True)
            self._has_failed_ahead = True

    def _steps_after(self, current: _Pass) -> dict[Request, StepInput] | None:
        """Of the requests that can go on, or None if too few can.

        In a small batch, one that sat a pass out would lose more than the wait costs. In a large one, some block is
        always about to end, and the device would wait after every pass.
        """
        running = len(self.scheduler.running)
        may_sit_out = running // 2 if running > PASS_CANVASES else 0
        steps: dict[Request, StepInput] = {}
        for count, (request, pending) in enumerate(current.results.pending.items(), start=1):
            step = self._sequences[request].decoder.look_ahead(pending)
            if step is not None:
                steps[request] = step
            elif count - len(steps) > may_sit_out:
                return None
        return steps

    def _launch(self, scheduled: SchedulerOutput, steps_ahead: Mapping[Request, StepInput]) -> _Pass:
        now = time.monotonic()
        inputs = {}
        for item in scheduled.requests:
            sequence = self._sequences[item.request]
            sequence.mark_scheduled(now)
            if item.predict:
                inputs[item.request] = steps_ahead.get(item.request) or sequence.decoder.next_input
        return _Pass(scheduled, inputs, self.runner.launch(scheduled, inputs), now)

    def _update(self, current: _Pass) -> None:
        steps_ahead = self._ahead.inputs if self._ahead else {}
        outputs = current.results.read(followed=steps_ahead)
        for request, hidden in current.results.prompt_rows.items():
            self._score(self._sequences[request], hidden)
        started = max(current.launched_at, self._last_read)
        self._last_read = time.monotonic()
        for item in current.scheduled.requests:
            request = item.request
            if request not in outputs or request not in self._sequences:
                continue
            sequence = self._sequences[request]
            # A prompt's last chunk shares its pass with the first step.
            prompt_share = item.encode / (item.encode + (request.lookahead or item.draft + 1))
            sequence.mark_prefilled(started + prompt_share * (self._last_read - started))
            self._apply(sequence, partial(sequence.decoder.update, outputs[request]))
            if request in steps_ahead and not (request.ready and sequence.decoder.next_input is steps_ahead[request]):
                self._discard_ahead(request)

    def _discard_ahead(self, request: Request) -> None:
        """The step has written only past the request's final tokens, where the next pass will write again."""
        if self._ahead is None:
            return
        if request in self._ahead.results.pending:
            self.discarded_steps += 1
        self._ahead.results.discard(request)
        if not self._sequences:
            self._ahead = None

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
            future = self._workers.submit(torch.inference_mode()(progress.deferred))
            self._deferred[future] = sequence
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
