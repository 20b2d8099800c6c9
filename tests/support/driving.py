"""Drive the engine's core by hand, one step at a time."""

import random
from dataclasses import replace

import torch

from serve_app.checkpoints.footprint import GIB
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import build_core
from serve_app.errors import RequestError
from serve_app.jobs import Block, Job, SamplingParams
from serve_app.tools.logits import our_logits
from tests.support.checkpoints import CANVAS


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(30, 380), k=length)


def changed(job, **fields):
    """Each field is the job's own, or else one of its sampling parameters."""
    own = {name: fields.pop(name) for name in list(fields) if hasattr(job, name)}
    return replace(job, **own).with_sampling(**fields)


def job_of(length, max_tokens=20, seed=0, steps=3, **fields):
    return changed(Job(prompt_of(length, seed), max_tokens, SamplingParams(seed=seed, max_steps=steps)), **fields)


def causal_job(length, max_tokens=20, seed=0, **sampling):
    return Job(prompt_of(length, seed), max_tokens, SamplingParams(seed=seed, decoding="causal", **sampling))


@torch.no_grad()
def causal_logits(reference, tokens):
    """transformers' encoder, through the same head and soft-cap."""
    hidden = reference.model.encoder.language_model(torch.tensor([tokens], device=reference.device)).last_hidden_state
    softcap = reference.config.text_config.final_logit_softcapping
    return (reference.lm_head(hidden[0]).float() / softcap).tanh() * softcap


def gb_of(model, pages):
    return (pages + 0.5) * PageLayout.of(model.weights).page_bytes / GIB


def core_of(model, backends=None, stops=False, pages=800, **options):
    """Unless `stops`, no token ends a reply. The cache starts as NaN, so a read of an unwritten slot fails a test."""
    model = model if stops else replace(model, denoising=replace(model.denoising, stop_tokens=()))
    options = {"device": model.weights.device.type, "kv_cache_gb": gb_of(model, pages), "tune": False} | options
    core = build_core(model, EngineOptions(**options), backends)
    with torch.inference_mode():
        for memory in core.runner.cache.memory.values():
            memory.fill_(torch.nan)
    return core


def logits_of(model, backends=None, **job_fields):
    return our_logits(core_of(model, backends), prompt_of(30), prompt_of(CANVAS, 1), **job_fields)


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


class Run:
    def __init__(self, core, job):
        self.updates = []
        self.sequence = core.prepare(job, self.updates.append)
        core.add(self.sequence)

    @property
    def blocks(self):
        return [update for update in self.updates if isinstance(update, Block)]

    @property
    def tokens(self):
        return [token for block in self.blocks for token in block.tokens]

    @property
    def logprobs(self):
        return [score.logprob for block in self.blocks for score in block.scores]

    @property
    def steps(self):
        return sum(block.steps for block in self.blocks)

    @property
    def cached(self):
        return self.blocks[0].prefill.cached_tokens

    @property
    def error(self):
        return next((update for update in self.updates if isinstance(update, RequestError)), None)


def finish(core):
    for _ in range(200_000):
        if not core.busy:
            return
        core.step()
    raise AssertionError("the engine never finished")


def run_together(core, jobs):
    runs = [Run(core, job) for job in jobs]
    finish(core)
    return runs


def run_alone(core, job):
    return run_together(core, [job])[0]


def assert_same_replies(runs, expected, tolerance=1e-3):
    for run, other in zip(runs, expected, strict=True):
        assert run.error is None
        assert run.tokens == other.tokens
        if run.blocks[0].scores is not None:
            torch.testing.assert_close(run.logprobs, other.logprobs, atol=tolerance, rtol=0)
