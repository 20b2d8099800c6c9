"""The benchmark's measurements of causal decoding and its drafts."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.conversation import Conversation, Message, Text, Tool
from serve_app.engine.calibration import measure_costs
from serve_app.engine.loading.loader import load
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import build_core
from serve_app.gemma.prompt.render import render
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.jobs import Block, Job, SamplingParams
from serve_app.tools.contestants import Easel, random_job, seconds
from serve_app.tools.report import Row
from serve_app.tools.workbench import BATCH

REPLY_TOKENS = 256
_SHORT_REPLY_DIVISOR = 16  # Without drafts all passes are alike, so a part of a reply shows the speed.
_WEATHER = Tool("get_weather", "", {"type": "object", "properties": {"city": {"type": "string"}}})
_STRUCTURED = {"json": ("Describe yourself in JSON", []), "call": ("What is the weather in Lisbon?", [_WEATHER])}


def causal_rows(easel: Easel, context: int, repeats: int) -> Iterator[Row]:
    costs = measure_costs(easel.core)
    easel.core.costs = costs
    yield {"scenario": "costs", "longest_draft": costs.causal_passes[-1], "canvas_step": costs.canvas_step}
    yield from _rows_without_drafts(easel, context, repeats)
    yield from _rows_with_predictions(easel, context, repeats)


def _rows_without_drafts(easel: Easel, context: int, repeats: int) -> Iterator[Row]:
    tokens = REPLY_TOKENS // _SHORT_REPLY_DIVISOR
    for batch in (1, BATCH):
        jobs = [
            replace(_job(context, seed), max_tokens=tokens).with_sampling(draft_sources=()) for seed in range(batch)
        ]
        taken = statistics.median(_write(easel, jobs)[0] for _ in range(repeats))
        yield {"scenario": "causal", "context": context, "batch": batch, "tokens_per_s": batch * tokens / taken}


def _rows_with_predictions(easel: Easel, context: int, repeats: int) -> Iterator[Row]:
    """A reply of random weights at a high temperature has no pattern, so only a true prediction can draft it."""
    job = _job(context, 0)
    wrong = random_job(REPLY_TOKENS, 1).tokens
    speedups: dict[str, list[float]] = {"useless": [], "right": []}
    replies = {}
    for _ in range(repeats):
        plain, reply = _write(easel, [job.with_sampling(draft_sources=())])
        for name, prediction in (("useless", wrong), ("right", reply.tokens)):
            taken, replies[name] = _write(easel, [replace(job, prediction=tuple(prediction))])
            speedups[name].append(plain / taken)
    for name, each in replies.items():
        yield {"scenario": "drafts", "prediction": name, "speedup": statistics.median(speedups[name]), **_counts(each)}


def demo_rows() -> Iterator[Row]:
    """The demo is the only model at hand that writes structured text, and so can draft for itself."""
    checkpoint = Checkpoint(DEMO_MODEL)
    options = EngineOptions(kv_cache_gb=0.1)
    easel = Easel(build_core(load(checkpoint, options), options))
    vocabulary = Vocabulary.of(checkpoint)
    easel.core.costs = measure_costs(easel.core)
    for name, (question, tools) in _STRUCTURED.items():
        prompt = render(Conversation([Message("user", [Text(question)])], tools), vocabulary)
        easel.updates.clear()
        easel.run([Job(prompt.tokens, REPLY_TOKENS, SamplingParams(seed=0, temperature=0, decoding="causal"))])
        yield {"scenario": "demo drafts", "reply": name, **_counts(_joined(easel))}


def _job(context: int, seed: int) -> Job:
    return Job(random_job(context, 1).tokens, REPLY_TOKENS, SamplingParams(seed=seed, temperature=2, decoding="causal"))


def _write(easel: Easel, jobs: list[Job]) -> tuple[float, Block]:
    """The seconds that it takes once the prompts are cached, and what is written."""
    jobs = [replace(job, branch_points=(len(job.tokens) - 1,)) for job in jobs]
    easel.run([replace(job, max_tokens=0) for job in jobs])
    easel.updates.clear()
    return seconds(lambda: easel.run(jobs)), _joined(easel)


def _joined(easel: Easel) -> Block:
    return reduce(Block.joined, (update for update in easel.updates if isinstance(update, Block)))


def _counts(reply: Block) -> Row:
    counts = reply.draft_counts
    return {"tokens": len(reply.tokens), "passes": reply.steps, "drafted": counts.drafted, "accepted": counts.accepted}
