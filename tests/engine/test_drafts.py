"""Drafts change how many passes a causal reply takes, and never the reply."""

import random
import re
from dataclasses import replace
from unittest.mock import patch

import pytest

from serve_app.engine.calibration import measure_costs
from serve_app.engine.decoding.costs import Costs
from serve_app.engine.scheduling.kv_manager import pages_for
from serve_app.jobs import Constraint, DraftCounts
from tests.support.checkpoints import CANVAS
from tests.support.driving import assert_same_replies, causal_job, core_of, prompt_of, run_alone, run_together

CHEAP = Costs(causal_passes=(1, 1, 1.01), canvas_step=0.01)  # so that every source is tried often


def edited(tokens, rng, edits):
    tokens = list(tokens)
    for _ in range(edits):
        at = rng.randrange(len(tokens) or 1)
        tokens[at : at + rng.randrange(6)] = prompt_of(rng.randrange(6), rng.random())
    return tuple(tokens)


def counts(run):
    return sum((block.draft_counts for block in run.blocks), DraftCounts())


def random_job(rng, constraint=None):
    sampling = {"temperature": rng.choice([0, 0.3, 1]), "top_k": rng.choice([0, 2]), "top_p": rng.choice([1, 0.8])}
    sampling |= rng.choice([{}, {"frequency_penalty": 0.3}, {"repetition_penalty": 1.3, "presence_penalty": -1}])
    job = causal_job(rng.randint(1, 40), rng.randint(20, 70), rng.randrange(1000), **sampling)
    return replace(job, constraint=constraint).with_sampling(top_logprobs=rng.choice([None, 1]), include_drafts=True)


def check_with_and_without(model, jobs, rng, **options):
    plain = run_together(core_of(model, **options), [job.with_sampling(draft_sources=()) for job in jobs])
    pages = pages_for(core_of(model).runner.groups, 112, CANVAS) + rng.choice([0, 4, 200])
    core = core_of(model, pages=pages, prefill_chunk=rng.choice([16, 2048]), **options)
    core.costs = CHEAP
    predictions = [edited(run.tokens, rng, 3)[: rng.choice([10, 99])] for run in plain]
    runs = run_together(core, [replace(job, prediction=each) for job, each in zip(jobs, predictions, strict=True)])
    assert_same_replies(runs, plain)
    assert core.scheduler.kv.pool.in_use == 0
    assert 0 < sum(counts(run).accepted for run in runs) < sum(counts(run).drafted for run in runs)


@pytest.mark.parametrize("seed", range(6))
def test_a_reply_is_the_same_with_drafts_across_windows_and_preemption(tiny, seed):
    rng = random.Random(seed)
    check_with_and_without(tiny, [random_job(rng) for _ in range(4)], rng)


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_is_the_same_with_drafts_under_a_grammar(tiny, vocabulary, seed):
    pytest.importorskip("llguidance")
    rng = random.Random(seed)
    constraint = Constraint('start: ("<" /[a-c]{2,5}/ "=" /[0-9]/ ">"){3,9}')
    jobs = [random_job(rng, constraint) for _ in range(3)]
    check_with_and_without(tiny, jobs, rng, stops=True)
    run = run_alone(core_of(tiny, stops=True), replace(jobs[0], max_tokens=200))
    assert re.fullmatch(r"(<[a-c]{2,5}=\d>){3,9}", vocabulary.spell(run.tokens[:-1]))
    assert not any(block.repairs for block in run.blocks)


def test_an_edit_is_realigned_after_each_change(tiny):
    job = causal_job(20, 600, temperature=2)
    tokens = run_alone(core_of(tiny), job.with_sampling(draft_sources=())).tokens
    original = tokens[:100] + prompt_of(7, 1) + tokens[100:300] + tokens[309:450] + prompt_of(3, 2) + tokens[453:]
    run = run_alone(core_of(tiny), replace(job, prediction=tuple(original)))
    assert run.tokens == tokens
    assert run.steps <= 600 / 12
    assert counts(run).predicted == 600 - 9 - 3


def test_each_source_drafts_only_if_it_is_allowed(tiny):
    job = causal_job(20, 80, temperature=0, logit_bias=((40, 4.0),)).with_sampling(include_drafts=True)
    job = replace(job, prediction=tuple(run_alone(core_of(tiny), job).tokens))
    core = core_of(tiny)
    for sources in [(), ("prediction",), ("context",), ("prediction", "context")]:
        run = run_alone(core, job.with_sampling(draft_sources=sources))
        assert {check.source for block in run.blocks for check in block.checks} - {None} == set(sources[:1])
        assert (run.steps < 80) == bool(sources)


def test_drafts_that_lose_are_given_up(tiny):
    run = run_alone(core_of(tiny), replace(causal_job(20, 400, temperature=2), prediction=tuple(prompt_of(400, 9))))
    checking = sum(Costs().of_checking(block.draft_counts.drafted) for block in run.blocks)
    canvases = (run.steps - len(run.blocks)) * Costs().canvas_step
    assert canvases > 0
    assert checking + canvases <= 1.1 * 400


def test_a_reply_goes_on_the_same_from_any_token(tiny):
    job = causal_job(20, 40, frequency_penalty=0.5)
    tokens = run_alone(core_of(tiny), job).tokens
    for done in (1, 17, 39):
        rest = replace(job, tokens=job.tokens + tokens[:done], produced=done, max_tokens=40 - done)
        run = run_alone(core_of(tiny), replace(rest, prediction=tuple(tokens)))
        assert run.tokens == tokens[done:]
        assert run.steps == 1
        assert counts(run).predicted == 40 - done


def test_a_draft_that_runs_out_of_memory_is_shortened(tiny):
    job = causal_job(20, 120)
    core = core_of(tiny)
    tokens = run_alone(core, job).tokens
    run = core.runner.launch

    def within_memory(scheduled, inputs):
        if any(item.draft > 40 for item in scheduled.requests):
            raise MemoryError
        return run(scheduled, inputs)

    core.runner.launch = within_memory
    drafted = run_alone(core, replace(job, prediction=tuple(tokens)))
    assert drafted.tokens == tokens
    assert drafted.steps < 10


def test_calibration_times_the_longest_draft(tiny):
    core = core_of(tiny)
    drafts = set()
    run = core.runner.launch
    core.runner.launch = lambda scheduled, inputs: drafts.add(scheduled.requests[0].draft) or run(scheduled, inputs)
    with patch("serve_app.engine.calibration._PATIENCE_S", 99):
        costs = measure_costs(core)
    assert drafts == {rows - 1 for rows in costs.rows}
