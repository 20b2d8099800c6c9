"""The benchmark's measurements of the engine's own thread: its time for a pass, and how often it runs ahead."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.conversation import Conversation, Message, Text
from serve_app.engine.buffers import InputBuffers
from serve_app.engine.core import Core
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.graphs import PassOutput, Step
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.layout import Layout
from serve_app.engine.loading.loader import LoadedModel, load, share_weights
from serve_app.engine.model.batch import CanvasState
from serve_app.engine.model.head import SamplerOutput
from serve_app.engine.options import EngineOptions
from serve_app.engine.runner import ModelRunner
from serve_app.engine.startup import build_core
from serve_app.gemma.prompt.render import render
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.jobs import Job, SamplingParams
from serve_app.tools import shapes
from serve_app.tools.contestants import Easel
from serve_app.tools.report import Row
from serve_app.tools.workbench import BATCH

HOST_CONTEXTS = (4_000, 120_000)
_PASSES = 100
_DRAFTED_TOKENS = 3_500
_USUAL_STEPS = 14
_ZIPF_EXPONENT = 1.1  # As in real text, the commonest token is then at thousands of places.
_PENALTIES: dict[str, Any] = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
_QUESTIONS = ("Who are you?", "Paint me a picture", "Describe yourself in JSON")
_SEEDS = range(8)


class _WithoutNetwork(ModelRunner):
    """It packs, uploads and hands out results as usual. In place of the network, it reads a text aloud."""

    text: Tensor
    replay_seconds = 0.0  # A device would do this work, so it is not counted as the host's.

    def record(self, step: Step) -> Step:
        def replay() -> PassOutput:
            started = time.perf_counter()
            output = step()
            self.replay_seconds += time.perf_counter() - started
            return output

        return replay

    def _forward(self, buffers: InputBuffers, layout: Layout) -> PassOutput:
        rows = layout.size.canvas
        hidden = buffers.state.conditioning.new_ones(layout.size.rows, self._weights.embedding.shape[1])
        if not rows:
            return PassOutput(hidden)
        best = self.text[buffers.field(layout, "positions")[:rows]].float()
        unsure = torch.full_like(best, 0.3)
        summary = torch.stack([best, unsure, unsure, unsure])
        return PassOutput(hidden, SamplerOutput(summary, CanvasState(best.int(), hidden[:rows])))

    def _draw(self, hidden: Tensor, buffers: InputBuffers, layout: Layout, count: int, masks: Tensor) -> Tensor:
        positions = buffers.field(layout, "positions")[buffers.draws(layout).rows[:count]]
        return self.text[positions + 1].repeat(2, 1)


def host_rows(contexts: Sequence[int], repeats: int) -> Iterator[Row]:
    """At the published vocabulary and page sizes. A round's time is the mean of its passes."""
    core, runner = _core_without_network()
    for context in contexts:
        rounds = defaultdict(list)
        for _ in range(repeats):
            for work, (job, text) in _kinds_of_work(context).items():
                runner.text = torch.from_numpy(text).int()
                for batch in (1, BATCH):
                    rounds[work, batch].append(_seconds_of_each_pass(core, runner, job, batch))
        for (work, batch), own in rounds.items():
            means = [1000 * statistics.mean(seconds) for seconds in own]
            times = {"ms": statistics.median(means), "best_ms": min(means), "worst_ms": max(means)}
            yield {
                "scenario": "host",
                "work": work.ljust(16),
                "context": context,
                "batch": batch,
                "passes": len(own[0]),
                **times,
            }


def _kinds_of_work(context: int) -> dict[str, tuple[Job, np.ndarray]]:
    """Each job, with the text that stands for the model. The sources of drafts are the default ones."""
    length = context + max(context, _DRAFTED_TOKENS) + (_PASSES // _USUAL_STEPS + 1) * shapes.CANVAS
    text = np.random.default_rng(0).zipf(_ZIPF_EXPONENT, length) % shapes.PUBLISHED_VOCABULARY
    prompt = text[:context]
    reply = text[context:][:_DRAFTED_TOKENS]
    blocks = Job(
        prompt.tolist(), _PASSES // _USUAL_STEPS * shapes.CANVAS, SamplingParams(seed=0, max_steps=_USUAL_STEPS)
    )
    causal = Job(prompt.tolist(), _PASSES, SamplingParams(seed=0, decoding="causal"))
    penalised = causal.with_sampling(**_PENALTIES)
    copying = replace(penalised, max_tokens=min(len(reply), context))
    predicting = replace(penalised, max_tokens=len(reply), prediction=tuple(reply.tolist()))
    return {
        "diffusion": (blocks, text),
        "causal": (causal, text),
        "with penalties": (penalised, text),
        "copied drafts": (copying, np.concatenate([prompt, text])),
        "predicted drafts": (predicting, text),
    }


def _core_without_network() -> tuple[Core, _WithoutNetwork]:
    narrow = {"hidden_size": 8, "num_experts": 8, "vocab_size": shapes.PUBLISHED_VOCABULARY, **shapes.ONE_PERIOD}
    weights = share_weights(shapes.random_model("eighth", "cpu", torch.float32, **narrow))
    options = EngineOptions(kv_cache_gb=1, max_batch_size=BATCH)
    core = build_core(LoadedModel(weights, DenoisingConfig(shapes.CANVAS, ())), options, Backends())
    with torch.inference_mode():
        runner = _WithoutNetwork(weights, None, Backends(), core.runner.cache, shapes.CANVAS, options)
        runner.text = torch.zeros(2 * shapes.CANVAS, dtype=torch.int32)
        runner.record_graphs(runner.record)
    core.runner = runner
    return core, runner


def _seconds_of_each_pass(core: Core, runner: _WithoutNetwork, job: Job, batch: int) -> list[float]:
    easel = Easel(core)
    for index in range(batch):
        easel.add_cached(replace(job, owner=str(index)))
    core.step()  # It admits them, which hashes their prompts.
    seconds = []
    while core.busy:
        started = time.perf_counter()
        runner.replay_seconds = 0
        core.step()
        seconds.append(time.perf_counter() - started - runner.replay_seconds)
    easel.run()  # raises if a job failed
    return seconds


def look_ahead_rows() -> Iterator[Row]:
    """The demo is the only model at hand whose blocks converge and whose replies end."""
    checkpoint = Checkpoint(DEMO_MODEL)
    options = EngineOptions(kv_cache_gb=0.1)
    core = build_core(load(checkpoint, options), options)
    vocabulary = Vocabulary.of(checkpoint)
    core.runner.is_asynchronous = True
    prompts = [render(Conversation([Message("user", [Text(each)])], []), vocabulary).tokens for each in _QUESTIONS]
    for decoding in ("diffusion", "causal"):
        passes = 0
        ahead = 0
        core.discarded_steps = 0
        jobs = [
            Job(prompt, shapes.CANVAS, SamplingParams(seed=seed, decoding=decoding))
            for prompt in prompts
            for seed in _SEEDS
        ]
        for job in jobs:
            Easel(core).add(job)
            while core.busy:
                core.step()
                passes += 1
                if core.has_pass_ahead:
                    ahead += 1
        counts = {"replies": len(jobs), "passes": passes, "queued_ahead": ahead, "discarded": core.discarded_steps}
        yield {"scenario": "look-ahead", "decoding": decoding, **counts}
