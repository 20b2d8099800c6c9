"""The benchmark's measurements of the engine's own thread: its time for a pass, and how often it runs ahead."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.blocks import Job, Sampling
from serve_app.checkpoint import DEMO_MODEL, Checkpoint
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
from serve_app.gemma.prompt import render
from serve_app.gemma.vocabulary import Vocabulary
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
    replay_seconds = 0.0  # of what the device would do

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


def host_rows(contexts: Sequence[int]) -> Iterator[Row]:
    """At the published vocabulary and page sizes, with the default sources of drafts."""
    core, runner = _core_without_network()
    for context in contexts:
        text = (
            np.random.default_rng(0).zipf(_ZIPF_EXPONENT, 2 * context + 8 * shapes.CANVAS) % shapes.PUBLISHED_VOCABULARY
        )
        copying = np.concatenate([text[:context], text])
        causal = Job(text[:context].tolist(), _PASSES, Sampling(seed=0), decoding="causal")
        penalised = replace(causal, sampling=Sampling(seed=0, **_PENALTIES))
        blocks = Job(causal.tokens, _PASSES // _USUAL_STEPS * shapes.CANVAS, Sampling(seed=0, max_steps=_USUAL_STEPS))
        drafted = replace(penalised, max_tokens=min(_DRAFTED_TOKENS, context))
        kinds = {
            "diffusion": (blocks, text),
            "causal": (causal, text),
            "with penalties": (penalised, text),
            "copied drafts": (drafted, copying),
            "predicted drafts": (
                replace(drafted, prediction=tuple(text[context:][: drafted.max_tokens].tolist())),
                text,
            ),
        }
        for name, (job, spoken) in kinds.items():
            runner.text = torch.from_numpy(spoken).int()
            for batch in (1, BATCH):
                yield {
                    "scenario": "host",
                    "work": name,
                    "context": context,
                    "batch": batch,
                    **_time(core, runner, job, batch),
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


def _time(core: Core, runner: _WithoutNetwork, job: Job, batch: int) -> Row:
    easel = Easel(core)
    for index in range(batch):
        easel.add_cached(replace(job, cache_salt=str(index)))
    core.step()  # It admits them, which hashes their prompts.
    seconds = []
    while core.busy:
        started, runner.replay_seconds = time.perf_counter(), 0
        core.step()
        seconds.append(time.perf_counter() - started - runner.replay_seconds)
    easel.run()  # raises if a job failed
    return {
        "passes": len(seconds),
        "median_ms": 1000 * float(np.median(seconds)),
        "mean_ms": 1000 * float(np.mean(seconds)),
    }


def look_ahead_rows() -> Iterator[Row]:
    """The demo is the only model at hand whose blocks converge and whose replies end."""
    checkpoint, options = Checkpoint(DEMO_MODEL), EngineOptions(kv_cache_gb=0.1)
    core, vocabulary = build_core(load(checkpoint, options), options), Vocabulary.of(checkpoint)
    core.runner.is_asynchronous = True
    prompts = [render(Conversation([Message("user", [Text(each)])], []), vocabulary).tokens for each in _QUESTIONS]
    for decoding in ("diffusion", "causal"):
        passes = ahead = core.discarded_steps = 0
        jobs = [
            Job(prompt, shapes.CANVAS, Sampling(seed=seed), decoding=decoding) for prompt in prompts for seed in _SEEDS
        ]
        for job in jobs:
            Easel(core).add(job)
            while core.busy:
                core.step()
                passes += 1
                ahead += core.has_pass_ahead
        counts = {"replies": len(jobs), "passes": passes, "queued_ahead": ahead, "discarded": core.discarded_steps}
        yield {"scenario": "look-ahead", "decoding": decoding, **counts}
