"""The engine without its thread: add jobs, and call `step` until they are done."""

import logging
import threading
from bisect import bisect_right
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from serve_app.blocks import Job, Load, Sampling
from serve_app.engine.backends import Backends, choose_backends
from serve_app.engine.decoding.decoder import Prediction
from serve_app.engine.decoding.diffusion import DiffusionDecoder
from serve_app.engine.decoding.writer import Writer
from serve_app.engine.loading.loader import LoadedModel
from serve_app.engine.loading.placement import GIB, cache_budget, keep_freed_memory
from serve_app.engine.model.kv_cache import CacheLayout
from serve_app.engine.options import EngineOptions
from serve_app.engine.runner import ModelRunner
from serve_app.engine.scheduling.prefix_cache import PrefixCache
from serve_app.engine.scheduling.request import Request
from serve_app.engine.scheduling.scheduler import Limits, ScheduledRequest, Scheduler
from serve_app.engine.sequence import Deliver, Sequence
from serve_app.errors import ContextOverflow, GenerationFailed, RequestError, StartupError

if TYPE_CHECKING:
    from serve_app.engine.decoding.grammar import GrammarMatcher, Grammars

logger = logging.getLogger(__name__)


class Core:
    def __init__(self, model: LoadedModel, options: EngineOptions, backends: Backends | None = None) -> None:
        self.backends = backends or choose_backends(model.weights, model.denoising.canvas_length, options)
        self._model = model
        if model.weights.device.type == "cpu":
            keep_freed_memory()
        self._layout = CacheLayout(model.weights, model.denoising.canvas_length)
        self._prefixes = PrefixCache(self._layout)
        budget = cache_budget(model.weights) if options.kv_cache_gb is None else int(options.kv_cache_gb * GIB)
        for_prefixes = budget if options.prefix_cache_gb is None else int(options.prefix_cache_gb * GIB)
        limits = Limits(options.max_batch_size, options.prefill_chunk, budget, for_prefixes)
        self._scheduler = Scheduler(limits, self._layout, self._prefixes)
        self._runner = ModelRunner(
            self.backends.network, self.backends.head, model.vision, self._layout, self._prefixes
        )
        # The most tokens, prompt and reply together, that fit when a request has the memory to itself.
        self.capacity = bisect_right(range(1, 2**30), budget, key=self._layout.request_bytes)
        self._batch_size = 0
        self._sequences: dict[Request, Sequence] = {}
        self._grammars: Grammars | None = None
        self._grammars_lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def load(self) -> Load:
        scheduler = self._scheduler
        counts = len(scheduler.running), len(scheduler.waiting), self._batch_size
        return Load(*counts, scheduler.reserved, self._prefixes.size, scheduler.limits.cache_bytes)

    def warm_up(self) -> None:
        """Two steps of a small job, so that the first request pays for no lazy set-up."""
        width = self._model.denoising.canvas_length
        if self.capacity < 2 * width:
            raise StartupError("no memory is left for the KV cache: raise kv_cache_gb, or set quantization to fp8")
        self.add(self.prepare(Job([0] * width, 1, Sampling(seed=0, max_steps=2)), lambda update: None))
        while self.busy:
            self.step()

    def prepare(self, job: Job, deliver: Deliver) -> Sequence:
        """Safe on any thread, and slow for a new grammar."""
        room = self.capacity - len(job.tokens)
        if room < 1:
            raise ContextOverflow.of(len(job.tokens), self.capacity - 1)
        job = replace(job, max_tokens=min(job.max_tokens, room))
        denoising = self._model.denoising.for_request(job.sampling)
        writer = Writer(job, denoising, self.backends.head, self._matcher(job))
        return Sequence(job, DiffusionDecoder(job, denoising, writer, len(self._model.weights.embedding)), deliver)

    def add(self, sequence: Sequence) -> None:
        if sequence.decoder.writer.finish:  # Its opening tokens have reached the limit.
            sequence.deliver(sequence.take_block())
        else:
            self._sequences[sequence.request] = sequence
            self._scheduler.waiting.append(sequence.request)

    def remove(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.request, None)
        self._scheduler.remove(sequence.request)

    @torch.inference_mode()
    def step(self) -> None:
        """Raises only if the device is beyond use."""
        scheduled = self._scheduler.schedule()
        work = scheduled.requests
        self._batch_size = len(work)
        for request in self._scheduler.running:
            self._sequences[request].scheduled()
        canvases = {item.request: self._sequences[item.request].decoder.next_canvas() for item in work if item.predict}
        try:
            outputs = self._runner.compute(scheduled, canvases)
        except Exception as error:
            self._recover(work, error)
            return
        for output in outputs:
            sequence = self._sequences[output.work.request]
            self._runner.commit(output)
            try:
                if output.work.predict:
                    hidden = output.hidden if output.reading else output.hidden[-1:]
                    sequence.update(Prediction(hidden, output.reading), output.prompt_read_at)
            except Exception as error:
                self._fail(sequence, error)
            if sequence.decoder.writer.finish:
                self.remove(sequence)
        self._prefixes.shrink_to(self._scheduler.prefix_room)

    def _recover(self, work: list[ScheduledRequest], error: Exception) -> None:
        if self._model.weights.device.type == "cuda":
            torch.cuda.synchronize()  # After a fault in a kernel every call fails, and this one ends the engine.
        self._scheduler.rewind(work)
        if _is_out_of_memory(error):
            logger.warning("A step of %d requests ran out of memory", len(work))
            if not self._scheduler.relieve(work):
                self._fail(
                    self._sequences[work[0].request],
                    GenerationFailed("The request does not fit in memory, even alone."),
                )
        elif len(work) > 1:
            self._scheduler.isolate(work)
        else:
            self._fail(self._sequences[work[0].request], error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("A request failed in the engine", exc_info=error)
            error = GenerationFailed(f"Generation failed with {type(error).__name__}. The server's log has more.")
        self.remove(sequence)
        sequence.deliver(error)

    def _matcher(self, job: Job) -> "GrammarMatcher | None":
        if job.constraint is None:
            return None
        from serve_app.engine.decoding.grammar import Grammars  # needs llguidance, which the tools do without

        model = self._model
        assert model.tokenizer_file
        with self._grammars_lock:
            if self._grammars is None:
                self._grammars = Grammars(
                    model.tokenizer_file, len(model.weights.embedding), model.denoising.stop_tokens
                )
        return self._grammars.matcher(job.constraint, job.tokens[len(job.tokens) - job.produced :])


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
