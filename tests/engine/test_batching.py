from dataclasses import replace

import pytest
import torch

from serve_app.engine.decoding.writer import Writer
from serve_app.engine.model.head import Head
from serve_app.jobs import Job, SamplingParams
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, core_of, finish, job_of, prompt_of, run_alone, run_together

JOBS = [
    job_of(3, max_tokens=30, seed=1, steps=2, top_logprobs=0),
    job_of(70, max_tokens=9, seed=2, steps=5, top_logprobs=0),
    Job(
        prompt_of(15),
        20,
        SamplingParams(seed=3, temperature=0.3, top_k=5, max_steps=4, canvas_length=5, top_logprobs=0),
    ),
    Job(prompt_of(33), 17, SamplingParams(seed=4, temperature=0, max_steps=3, entropy_bound=20, top_logprobs=0)),
]


def test_requests_that_join_at_any_step_say_what_they_say_alone(tiny):
    core = core_of(tiny, prefill_chunk=16)
    runs = []
    for job in JOBS:
        runs.append(Run(core, job))
        core.step()
    assert core.load.batch_size > 2
    finish(core)
    for job, run in zip(JOBS, runs, strict=True):
        alone = run_alone(core_of(tiny), job)
        assert run.tokens == alone.tokens
        assert run.logprobs == pytest.approx(alone.logprobs, abs=1e-3)


@pytest.mark.parametrize("limit", [1, CANVAS - 1, CANVAS, CANVAS + 1])
def test_the_limit_is_exact(tiny, limit):
    run = run_alone(core_of(tiny), job_of(5, max_tokens=limit))
    assert len(run.tokens) == limit
    assert [block.finish for block in run.blocks][-1] == "length"


def test_a_block_ends_at_its_first_stop_token(tiny):
    tokens = run_alone(core_of(tiny), job_of(5)).tokens
    stopping = replace(tiny, denoising=replace(tiny.denoising, stop_tokens=(tokens[CANVAS + 2],)))
    run = run_alone(core_of(stopping, stops=True), job_of(5))
    assert run.tokens == tokens[: tokens.index(tokens[CANVAS + 2]) + 1]
    assert run.blocks[-1].finish == "stop"


def test_a_canvas_of_only_padding_ends_the_reply(tiny):
    writer = Writer(Job([5], 99), tiny.denoising, Head(tiny.weights), None)
    for proposal in ([40] + [0] * (CANVAS - 1), [0] * CANVAS):
        assert writer.finish is None
        writer.write(proposal, torch.zeros(CANVAS, 32))
    assert writer.finish == "stop"
    assert writer.tokens[1 + CANVAS :] == [tiny.denoising.stop_tokens[0]]


def test_a_job_that_takes_over_after_any_block_says_the_same(tiny):
    job = job_of(7, max_tokens=4 * CANVAS)
    tokens = run_alone(core_of(tiny), job).tokens
    for done in (CANVAS, 3 * CANVAS):
        rest = replace(job, tokens=job.tokens + tokens[:done], max_tokens=job.max_tokens - done, produced=done)
        assert run_alone(core_of(tiny), rest).tokens == tokens[done:]


def test_seeds_differ_and_no_seed_is_random(tiny):
    jobs = [Job(prompt_of(5), 16, SamplingParams(seed=seed, max_steps=2)) for seed in (1, 2, None, None)]
    assert len({tuple(run.tokens) for run in run_together(core_of(tiny), jobs)}) == 4


def test_a_long_prompt_does_not_stall_a_running_stream(tiny):
    core = core_of(tiny, prefill_chunk=32)
    stream = Run(core, job_of(4, max_tokens=400, steps=1))
    core.step()
    long = Run(core, job_of(300, steps=1))
    for step in range(2, 12):
        core.step()
        assert len(stream.blocks) == step
    assert 0 < long.sequence.request.encoded < 300


def test_a_short_prompt_overtakes_a_long_one(tiny):
    core = core_of(tiny, prefill_chunk=32)
    long = Run(core, job_of(300, steps=1))
    short = Run(core, job_of(10, steps=1))
    core.step()
    assert short.blocks
    assert not long.blocks


def test_a_last_block_is_never_encoded_and_others_share_a_step(tiny):
    core = core_of(tiny)
    steps = 0
    Run(core, job_of(5, max_tokens=3 * CANVAS, steps=2))
    while core.busy:
        core.step()
        steps += 1
    assert steps == 3 * 2


def test_only_the_first_canvas_is_narrowed(tiny):
    run = run_alone(core_of(tiny), job_of(5, max_tokens=2 + CANVAS, first_canvas_length=2))
    assert [len(block.tokens) for block in run.blocks] == [2, CANVAS]


def test_scores_are_the_last_steps_distribution(tiny):
    (block,) = run_alone(core_of(tiny), job_of(5, max_tokens=6, top_logprobs=3)).blocks
    for token, score in zip(block.tokens, block.scores, strict=True):
        assert len(score.top) == 3
        assert score.top[0] == (token, score.logprob)
        assert score.logprob < 0
