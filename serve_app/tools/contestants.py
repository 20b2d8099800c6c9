"""Three ways to run the same jobs, for timing side by side."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList

from serve_app.engine.core import Core
from serve_app.engine.scheduling.request import Request
from serve_app.errors import RequestError
from serve_app.jobs import Job, SamplingParams, Update
from serve_app.tools.client import post

_PLAIN_TOKENS = range(120, 360)
_FILL_CHUNK = 2048


def random_job(length: int, steps: int, max_tokens: int = 1) -> Job:
    """Blocks of exactly `steps` steps. The tokens are new each time, so that no cache helps."""
    sampling = SamplingParams(seed=0, max_steps=steps, confidence_threshold=0)
    return Job(random.choices(_PLAIN_TOKENS, k=length), max_tokens, sampling)


class Easel:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.updates: list[Update | RequestError] = []

    def add(self, job: Job) -> None:
        self.core.add(self.core.prepare(job, self.updates.append))

    def add_cached(self, job: Job) -> None:
        """Adds a job as if its prompt had been prefilled. It gets pages, with whatever they happen to hold."""
        cached = job.tokens
        if job.sampling.decoding == "causal":  # Its first pass needs one token to encode.
            cached = cached[:-1]
        kv = self.core.scheduler.kv
        stand_in = Request(replace(job, tokens=cached, branch_points=(len(cached),)))
        kv.attach(stand_in)
        while stand_in.unencoded:
            count = min(stand_in.unencoded, self.core.model.denoising.canvas_length)
            if not kv.grow(stand_in, stand_in.encoded + count):
                raise MemoryError("the KV cache cannot hold this context")
            kv.advance(stand_in, count)
        kv.detach(stand_in)
        self.add(job)

    def run(self, jobs: Sequence[Job] = ()) -> None:
        for job in jobs:
            self.add(job)
        while self.core.busy:
            self.core.step()
        for update in self.updates:
            if isinstance(update, RequestError):
                raise update

    def step_ms(self, context: int, steps: int, batch: int = 1) -> float:
        """The median of all steps but the first, which is not conditioned. A step ends by waiting for the device."""
        return self._pass_ms([random_job(context, steps) for _ in range(batch)], steps)

    def token_ms(self, context: int, tokens: int) -> float:
        job = random_job(context, 1, tokens).with_sampling(decoding="causal", draft_sources=())
        return self._pass_ms([job], tokens)

    def _pass_ms(self, jobs: Sequence[Job], passes: int) -> float:
        for job in jobs:
            self.add_cached(job)
        ends = []
        for _ in range(passes):
            self.core.step()
            ends.append(time.perf_counter())
        if self.core.busy:
            raise MemoryError("the KV cache cannot hold this batch")
        self.run()
        return _median_interval_ms(ends)


class Transformers:
    """One `generate` call at a time: it batches only requests that are alike."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._generate(job).cpu()

    def step_ms(self, context: int, steps: int) -> float:
        """`generate` shows each step's logits to its processors, so the time between two calls is one whole step."""
        ends = []

        def note_time(tokens: Tensor, logits: Tensor) -> Tensor:
            logits[0, 0, 0].item()
            ends.append(time.perf_counter())
            return logits

        # The cache goes by position, since its keyword differs between releases.
        processors = LogitsProcessorList([note_time])
        self._generate(random_job(1, steps), self._random_cache(context - 1), logits_processor=processors)
        return _median_interval_ms(ends)

    def _generate(self, job: Job, *cache: Any, **options: Any) -> Tensor:
        prompt = torch.tensor([job.tokens], device=self.model.device)
        steps = job.sampling.max_steps
        limits = {"max_new_tokens": self.model.config.canvas_length, "max_denoising_steps": steps}
        never_stable = {"stability_threshold": steps}
        return self.model.generate(prompt, *cache, **limits, **never_stable, **options).sequences

    def _random_cache(self, length: int) -> Any:
        cache = DynamicCache(config=self.model.config.text_config)
        for index, layer in enumerate(self.model.model.decoder.layers):
            attention = layer.self_attn
            embedding = self.model.model.decoder.embed_tokens.weight  # for its device and type
            heads = attention.k_proj.out_features // attention.head_dim
            shape = 1, heads, min(length, _FILL_CHUNK), attention.head_dim
            keys, values = embedding.new_empty(2, *shape).normal_()
            for start in range(0, length, _FILL_CHUNK):
                cache.update(keys[:, :, : length - start], values[:, :, : length - start], index)
        return cache


class OverHttp:
    def __init__(self, url: str) -> None:
        self._url = url

    def step_ms(self, context: int, steps: int) -> float:
        """Subtracts a run of one step from a run of `steps`, after the same cached prompt, so all else cancels out."""
        prompt = random_job(context, steps).tokens

        def run(count: int) -> None:
            body = {"prompt": prompt, "max_tokens": 1, "num_inference_steps": count}
            post(f"{self._url}/v1/completions", body).read()

        run(1)  # This caches the prompt.
        all_steps = seconds(lambda: run(steps))
        one_step = seconds(lambda: run(1))
        return 1000 * (all_steps - one_step) / (steps - 1)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _median_interval_ms(times: Sequence[float]) -> float:
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(times))
