"""Queueing a pass before the last one is read changes when things happen, and never a reply."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from serve_app.engine.decoding.canvas import Canvas
from serve_app.engine.decoding.costs import Costs
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.scheduling.kv_manager import pages_for
from serve_app.engine.startup import record_graphs
from serve_app.jobs import CanvasDraft, Constraint, Job, SamplingParams
from serve_app.tools.host import look_ahead_rows
from tests.support.checkpoints import CANVAS
from tests.support.driving import (
    Run,
    assert_same_replies,
    causal_job,
    changed,
    core_of,
    finish,
    job_of,
    prompt_of,
    run_together,
)

GRAMMAR = Constraint('start: ("<" /[a-c]{2,5}/ ">"){2,4}')


@pytest.fixture(scope="module")
def model(tiny):
    """Its blocks converge at no fixed step, and its replies often stop."""
    denoising = replace(
        tiny.denoising, stability_threshold=0, stop_tokens=(*tiny.denoising.stop_tokens, *range(40, 46))
    )
    return replace(tiny, denoising=denoising)


@pytest.fixture
def never_waits_for_convergence(monkeypatch):
    monkeypatch.setattr(Canvas, "may_end_next", False)


def overlapping(model, **options):
    core = core_of(model, **options)
    core.runner.is_asynchronous = True
    return core


def on_graphs(model, **options):
    """Graphs share their memory, so any replay spoils what the earlier ones gave."""
    backends = Backends()
    outputs = []
    for backend in vars(backends).values():
        backend.capturable = True

    def replay(step):
        while outputs:
            outputs.pop().fill_(-7)
        output = step()
        outputs.extend([output.sampled.summary, output.sampled.state.kept_tokens] if output.sampled else [])
        outputs.extend([] if output.drawn is None else [output.drawn])
        return output

    core = core_of(model, backends, **options)
    with torch.inference_mode():
        record_graphs(core.runner, lambda step: partial(replay, step), "triton")
    return core


def random_job(rng, constraints):
    length = rng.randint(1, 50)
    seed = rng.randrange(1000)
    fields = {"branch_points": (length // 2,), "min_tokens": rng.choice([0, 0, 12])}
    fields |= rng.choice([{}] * 5 + [{"top_logprobs": 1}, {"prompt_logprobs": 0}, *constraints])
    if rng.random() < 0.5:
        sampling = SamplingParams(seed, max_steps=rng.randint(1, 7), confidence_threshold=rng.uniform(0.5, 2))
        return changed(Job(prompt_of(length, seed), rng.randint(1, 40), sampling), include_drafts=True, **fields)
    penalties = rng.choice([{}, {"frequency_penalty": -2}, {"repetition_penalty": 0.5, "logit_bias": ((50, 3.0),)}])
    sources = rng.choice([(), ("context",), ("context", "canvas")])
    return changed(causal_job(length, rng.randint(1, 40), seed, **penalties), draft_sources=sources, **fields)


def check_against_the_plain_loop(model, rng, constraints=(), make_core=overlapping):
    jobs = [random_job(rng, constraints) for _ in range(8)]
    expected = run_together(core_of(model, stops=True), jobs)
    pages = pages_for(core_of(model).runner.groups, 100, CANVAS) + rng.choice([0, 3, 200])
    core = make_core(
        model, stops=True, pages=pages, prefill_chunk=rng.choice([16, 99]), max_batch_size=rng.choice([2, 3])
    )
    core.costs = rng.choice([Costs(), Costs(causal_passes=(1, 1, 1.01), canvas_step=0.01)])
    runs = []
    aborted = set()
    passes_ahead = 0
    while len(runs) < len(jobs) or core.busy:
        if len(runs) < len(jobs) and (rng.random() < 0.3 or not core.busy):
            runs.append(Run(core, jobs[len(runs)]))
        core.step()
        passes_ahead += core.has_pass_ahead
        if rng.random() < 0.02:
            aborted.add(run := rng.choice(runs))
            core.remove(run.sequence)
        elif core.scheduler.running and rng.random() < 0.03:
            core.scheduler._preempt(rng.choice(core.scheduler.running))
    assert passes_ahead
    assert not core.has_pass_ahead
    assert core.scheduler.kv.pool.in_use == 0
    for job, run, plain in zip(jobs, runs, expected, strict=True):
        if run in aborted:
            assert run.tokens == plain.tokens[: len(run.tokens)]
            continue
        assert_same_replies([run], [plain])
        assert run.blocks[-1].finish == plain.blocks[-1].finish
        if job.sampling.decoding != "causal":
            assert [block.steps for block in run.blocks] == [block.steps for block in plain.blocks]
            assert drafts_of(run) == drafts_of(plain)
    return core


def drafts_of(run):
    return [(update.step, update.tokens) for update in run.updates if isinstance(update, CanvasDraft)]


@pytest.mark.parametrize("seed", range(6))
def test_replies_are_the_plain_loops_through_aborts_and_preemption(model, seed):
    check_against_the_plain_loop(model, random.Random(seed))


@pytest.mark.parametrize("seed", range(6, 12))
def test_they_are_when_blocks_end_under_a_step_that_is_already_queued(model, never_waits_for_convergence, seed):
    assert check_against_the_plain_loop(model, random.Random(seed)).discarded_steps


@pytest.mark.parametrize("seed", range(4))
def test_they_are_beside_grammars(model, never_waits_for_convergence, seed):
    pytest.importorskip("llguidance")
    check_against_the_plain_loop(model, random.Random(seed), [{"constraint": GRAMMAR}] * 4)


@pytest.mark.parametrize("seed", range(8, 12))  # With 7, two experts tie, and a graph's padding rounds the other way.
def test_they_are_through_graphs(model, never_waits_for_convergence, seed):
    check_against_the_plain_loop(model, random.Random(seed), make_core=on_graphs)


def test_what_a_replay_hands_out_outlasts_the_next_one(tiny, monkeypatch):
    core = on_graphs(tiny)
    handed_out = []
    replay = core.runner.graphs.replay

    def keeping(given):
        output = replay(given)
        kept = tensors_in([output.hidden, output.sampled.state])
        handed_out.extend((tensor, tensor.clone()) for tensor in kept)
        return output

    monkeypatch.setattr(core.runner.graphs, "replay", keeping)
    run_together(core, [job_of(5, steps=3)])
    assert len(handed_out) > 3
    assert all(tensor.equal(copy) for tensor, copy in handed_out)


@pytest.mark.parametrize("least", [1, 2, 5])
def test_a_reply_may_stop_at_exactly_its_min_tokens(model, least):
    job = causal_job(9, 20, logit_bias=((40, 100.0),)).with_sampling(draft_sources=(), min_tokens=least)
    (run,), (plain,) = (run_together(make(model, stops=True), [job]) for make in (overlapping, core_of))
    assert run.tokens == plain.tokens
    assert least <= len(run.tokens) <= least + 1


def passes_ahead(core, job):
    Run(core, job)
    ahead = []
    while core.busy:
        core.step()
        ahead.append(core.has_pass_ahead)
    return ahead


def test_only_the_last_step_of_a_block_or_a_reply_is_waited_for(tiny):
    core = overlapping(tiny)
    assert passes_ahead(core, job_of(5, 2 * CANVAS, steps=3)) == [True, True, False] * 2
    assert passes_ahead(core, causal_job(5, 4).with_sampling(draft_sources=())) == [True, True, True, False]
    assert core.discarded_steps == 0


def test_a_step_that_may_well_converge_is_waited_for(model):
    core = overlapping(model)
    job = Job(prompt_of(5), 2 * CANVAS, SamplingParams(0, confidence_threshold=9))
    assert passes_ahead(core, job) == [False, False]


def test_no_block_of_the_demo_costs_an_extra_pass():
    diffusion, causal = look_ahead_rows()
    assert diffusion["queued_ahead"] > diffusion["passes"] / 5
    assert diffusion["discarded"] == 0
    assert causal["discarded"] <= causal["replies"]


def test_a_pass_that_fails_to_launch_ahead_is_tried_again(tiny, caplog):
    jobs = [job_of(20), causal_job(9, frequency_penalty=-2).with_sampling(draft_sources=())]
    core = overlapping(tiny)
    calls = iter(range(1000))
    forward = core.runner._forward

    def failing(*inputs):
        output = forward(*inputs)
        if next(calls) in (1, 2):
            raise torch.OutOfMemoryError
        return output

    core.runner._forward = failing
    assert_same_replies(run_together(core, jobs), run_together(core_of(tiny), jobs))
    assert caplog.text.count("could not be queued ahead") == 1


def test_nan_in_a_pass_that_was_followed_fails_that_request_alone(tiny):
    core = overlapping(tiny)
    jobs = [job_of(5, steps=6), job_of(6, seed=1, steps=6)]
    broken, other = (Run(core, job) for job in jobs)
    core.step()
    with torch.inference_mode():
        core._ahead.results.pending[broken.sequence.request].state.conditioning.fill_(torch.nan)
    finish(core)
    assert "NaN" in broken.error.message
    assert_same_replies([other], run_together(core_of(tiny), jobs[1:]))
