"""Three ways to run the same requests, for timing side by side."""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from serve_app.blocks import Job, Sampling, Update
from serve_app.engine.core import Core
from serve_app.errors import RequestError
from serve_app.tools.client import post

_FIRST_PLAIN_TOKEN = 120


@dataclass(frozen=True)
class Ask:
    """One block, of exactly `steps` steps."""

    prompt: list[int]
    steps: int
    shared_prefix: int = 0

    @classmethod
    def random(cls, length: int, steps: int) -> "Ask":
        """New tokens each time, so that no cache helps."""
        return cls([random.randrange(_FIRST_PLAIN_TOKEN, 3 * _FIRST_PLAIN_TOKEN) for _ in range(length)], steps)


class Contestant(Protocol):
    def run(self, asks: Sequence[Ask]) -> None: ...


class Transformers:
    """One `generate` call at a time: it batches only requests that are alike."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def run(self, asks: Sequence[Ask]) -> None:
        for ask in asks:
            prompt = torch.tensor([ask.prompt], device=self._model.device)
            limits = {"max_new_tokens": self._model.config.canvas_length, "max_denoising_steps": ask.steps}
            never_stable = {"stability_threshold": ask.steps}
            self._model.generate(prompt, **limits, **never_stable).sequences.cpu()


class Easel:
    def __init__(self, core: Core, canvas_length: int) -> None:
        self.core, self._canvas_length = core, canvas_length
        self.updates: list[Update | RequestError] = []

    def add(self, asks: Sequence[Ask]) -> None:
        for ask in asks:
            sampling = Sampling(seed=0, max_steps=ask.steps, confidence_threshold=0)
            points = (ask.shared_prefix,) if ask.shared_prefix else ()
            self.core.add(
                self.core.prepare(
                    Job(ask.prompt, self._canvas_length, sampling, branch_points=points), self.updates.append
                )
            )

    def run(self, asks: Sequence[Ask]) -> None:
        self.add(asks)
        while self.core.busy:
            self.core.step()
        for update in self.updates:
            if isinstance(update, RequestError):
                raise update


class OverHttp:
    def __init__(self, url: str, canvas_length: int) -> None:
        self._url, self._canvas_length = url, canvas_length

    def run(self, asks: Sequence[Ask]) -> None:
        for ask in asks:
            body = {"prompt": ask.prompt, "max_tokens": self._canvas_length, "num_inference_steps": ask.steps}
            post(f"{self._url}/v1/completions", body).read()


def seconds(contestant: Contestant, asks: Sequence[Ask]) -> float:
    started = time.perf_counter()
    contestant.run(asks)
    return time.perf_counter() - started


def step_ms(contestant: Contestant, prompt_length: int, batch: int, steps: int, repeats: int) -> float:
    """What one more step costs: a run of `steps` less a run of one, so that prefill and set-up cancel out."""

    def median_seconds(count: int) -> float:
        runs = ([Ask.random(prompt_length, count) for _ in range(batch)] for _ in range(repeats))
        return statistics.median(seconds(contestant, asks) for asks in runs)

    contestant.run([Ask.random(prompt_length, 2) for _ in range(batch)])
    return 1000 * (median_seconds(steps) - median_seconds(1)) / (steps - 1)
