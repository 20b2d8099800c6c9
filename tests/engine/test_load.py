"""More requests than a pass has rows for, and canvases that follow the load."""

import random
from dataclasses import replace

import pytest

from serve_app.engine.decoding.costs import Costs
from serve_app.engine.decoding.widths import WidthByLoad
from serve_app.engine.options import PASS_CANVASES, PASS_SPANS
from serve_app.jobs import Constraint, SamplingParams, SeedCanvas
from tests.support.checkpoints import CANVAS
from tests.support.driving import (
    Run,
    assert_same_replies,
    causal_job,
    changed,
    core_of,
    finish,
    job_of,
    run_alone,
    run_together,
)

WIDE = 64


@pytest.fixture
def wide(tiny):
    return replace(tiny, denoising=replace(tiny.denoising, canvas_length=WIDE))


def passes_of(core):
    """A list that gets each pass's requests, with the canvas rows of each."""
    passes = []
    launch = core.runner.launch

    def noting(scheduled, inputs):
        passes.append([(item, item.request.lookahead * item.predict) for item in scheduled.requests])
        return launch(scheduled, inputs)

    core.runner.launch = noting
    return passes


def widths_of(run):
    return [len(block.tokens) for block in run.blocks]


def test_the_width_changes_only_once_the_load_is_two_requests_out_of_its_range():
    policy = WidthByLoad(256)
    shapes = []
    for running in (1, 3, 4, 2, 12, 13, 11, 10, 1, 64, 0):
        policy.observe(running)
        shapes.append(policy.shape_for(SamplingParams()))
    assert [width for width, _ in shapes] == [256, 256, 128, 128, 128, 32, 32, 128, 256, 32, 256]
    assert all(freezes == (width == 32) for width, freezes in shapes)


@pytest.mark.parametrize(("count", "width"), [(2, WIDE), (5, WIDE // 2), (16, WIDE // 8)])
def test_a_block_under_load_is_the_one_that_a_request_would_get_by_asking_for_its_width(wide, count, width):
    jobs = [job_of(9, WIDE, seed=n, top_logprobs=0) for n in range(count)]
    runs = run_together(core_of(wide, canvas_policy="by_load", max_batch_size=16), jobs)
    asking = [changed(job, canvas_length=width, freeze=count == 16) for job in jobs[:2]]
    assert_same_replies(runs[:2], run_together(core_of(wide), asking))
    assert widths_of(runs[0]) == [width] * (WIDE // width)


def test_the_default_policy_never_narrows(wide):
    runs = run_together(core_of(wide, max_batch_size=16), [job_of(9, WIDE, seed=n, steps=1) for n in range(16)])
    assert {tuple(widths_of(run)) for run in runs} == {(WIDE,)}


@pytest.mark.parametrize(
    ("fields", "width"),
    [
        ({"canvas_length": 20}, 20),
        ({"seed_canvas": SeedCanvas((40,) * WIDE, pinned=(50,))}, WIDE),
        ({"read_only": True}, WIDE),
        ({"freeze": False}, WIDE // 2),
        ({"first_canvas_length": 3}, 3),
    ],
)
def test_a_request_keeps_the_canvas_that_it_chose(wide, fields, width):
    jobs = [job_of(9, WIDE, **fields), *(job_of(9, 16, seed=n) for n in range(15))]
    own, *_ = run_together(core_of(wide, canvas_policy="by_load", max_batch_size=16), jobs)
    assert widths_of(own)[0] == width


def test_a_block_that_has_begun_keeps_its_width_and_the_next_follows_the_load(wide):
    core = core_of(wide, canvas_policy="by_load", max_batch_size=16)
    first = Run(core, job_of(9, 2 * WIDE + 8))
    core.step()
    others = [Run(core, job_of(9, 8, seed=n, steps=4, entropy_bound=0)) for n in range(15)]
    finish(core)
    assert widths_of(first) == [WIDE, 8, WIDE]
    assert {run.steps for run in others} == {4}


def test_requests_that_wait_for_a_place_are_no_load(wide):
    jobs = [job_of(9, WIDE, seed=n, steps=1) for n in range(16)]
    runs = run_together(core_of(wide, canvas_policy="by_load", max_batch_size=2), jobs)
    assert {tuple(widths_of(run)) for run in runs} == {(WIDE,)}


def test_full_canvases_take_turns_evenly_and_say_what_they_say_alone(tiny):
    core = core_of(tiny, max_batch_size=128)
    passes = passes_of(core)
    jobs = [job_of(5, CANVAS, seed=n, top_logprobs=0) for n in range(24)]
    runs = run_together(core, jobs)
    assert [len(each) for each in passes] == [PASS_CANVASES] * 9
    assert len({item.request for each in passes[:3] for item, _ in each}) == 24
    assert_same_replies(runs[::5], [run_alone(core_of(tiny), job) for job in jobs[::5]])


def test_128_causal_requests_share_each_pass(wide):
    core = core_of(wide, max_batch_size=128, pages=2000)
    passes = passes_of(core)
    jobs = [causal_job(3, 4, seed=n, draft_sources=(), frequency_penalty=1) for n in range(128)]
    runs = run_together(core, jobs)
    assert [len(each) for each in passes] == [128] * 4
    assert_same_replies(runs[::40], [run_alone(core_of(wide), job) for job in jobs[::40]])


def varied_jobs(rng):
    for seed in range(40):
        length = rng.randrange(1, 40)
        yield rng.choice(
            [
                job_of(length, 12, seed, steps=rng.randrange(1, 6)),
                job_of(length, 9, seed, canvas_length=rng.randrange(1, CANVAS), freeze=True),
                job_of(length, 9, seed, constraint=Constraint("start: /[a-f]{30}/") if seed % 9 == 0 else None),
                causal_job(length, 9, seed, draft_sources=()),
                replace(causal_job(length, 30, seed, temperature=0), prediction=tuple(range(40, 90))),
            ]
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_no_mix_of_requests_outgrows_a_pass_or_changes_a_reply(tiny, seed, looks_ahead):
    jobs = list(varied_jobs(random.Random(seed)))
    core = core_of(tiny, max_batch_size=128, prefill_chunk=32, stops=True, pages=[800, 800, 60][seed])
    core.costs = Costs(causal_passes=(1, 1, 1))
    core.runner.is_asynchronous = looks_ahead
    passes = passes_of(core)
    runs = run_together(core, jobs)
    assert_same_replies(runs, run_together(core_of(tiny, stops=True), jobs))
    crowded = [each for each in passes if len(each) > PASS_CANVASES]
    assert crowded
    assert max(sum(rows for _, rows in each) for each in passes) <= PASS_CANVASES * CANVAS
    assert max(sum(item.encode + item.draft for item, _ in each) for each in crowded) <= PASS_CANVASES * CANVAS + 40


def test_a_pass_has_no_more_spans_than_its_graph(wide):
    core = core_of(wide, max_batch_size=128, pages=2000)
    passes = passes_of(core)
    run_together(core, [job_of(2, 2, seed=n, steps=1, canvas_length=1) for n in range(100)])
    assert max(sum(bool(rows) + bool(item.encode) for item, rows in each) for each in passes) == PASS_SPANS


def test_in_a_large_batch_one_block_that_is_ending_does_not_keep_the_device_waiting(wide):
    core = core_of(wide, max_batch_size=16)
    core.runner.is_asynchronous = True
    for n in range(12):
        Run(core, job_of(5, 8, seed=n, steps=1 if n == 0 else 9, canvas_length=8))
    core.step()
    assert core.has_pass_ahead
    assert core.discarded_steps == 0
