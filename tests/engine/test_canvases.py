"""Seed canvases, pins, the late threshold and the cut of a block that repeats itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from serve_app.engine.branches import split
from serve_app.engine.decoding.canvas import Canvas, Noise
from serve_app.engine.model.batch import CanvasState
from serve_app.engine.model.step import CanvasOutput
from serve_app.jobs import Block, Branch, CanvasDraft, Job, SamplingParams, SeedCanvas
from serve_app.tools.logits import reference_logits
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, changed, core_of, finish, job_of, prompt_of, run_alone

SEED = tuple(prompt_of(CANVAS, 5))


def test_a_seed_canvas_read_once_gives_transformers_logits(tiny, reference):
    listed = (50, 60)
    job = Job(prompt_of(20), CANVAS, SamplingParams(step_cap=1, seed_canvas=SeedCanvas(SEED), top_logprobs=0))
    expected = reference_logits(reference, job.tokens, list(SEED))[0].log_softmax(-1)
    stopping = replace(tiny, denoising=replace(tiny.denoising, stop_tokens=(int(expected[2].argmax()),)))
    (block,) = run_alone(
        core_of(stopping, stops=True), job.with_sampling(read_only=True, logprob_token_ids=listed)
    ).blocks
    assert block.tokens == expected.argmax(-1).tolist()
    assert block.steps == 1
    found = torch.tensor([[logprob for _, logprob in score.top] for score in block.scores])
    torch.testing.assert_close(found, expected[:, listed], atol=1e-3, rtol=0)
    assert len(run_alone(core_of(stopping, stops=True), job).tokens) <= 3


def test_a_pin_keeps_its_token_without_conditioning_in_the_first_block_only(tiny):
    core = core_of(tiny)
    pins = [1, 6]
    run = Run(core, job_of(20, 2 * CANVAS, steps=4, seed_canvas=SeedCanvas(SEED, tuple(pins)), include_drafts=True))
    for _ in range(3):
        core.step()
        step = run.sequence.decoder.next_input
        assert step.noise[pins].tolist() == [SEED[1], SEED[6]]
        assert (step.state.kept_tokens[pins] == -1).all()
        assert step.state.conditioning.any(dim=1).tolist() == [at not in pins for at in range(CANVAS)]
    finish(core)
    drafts = [update.tokens for update in run.updates if isinstance(update, CanvasDraft)]
    assert [(tokens[1], tokens[6]) == (SEED[1], SEED[6]) for tokens in drafts] == [True] * 4 + [False] * 4
    assert [at for at in range(CANVAS) if run.tokens[at] == SEED[at]] == pins


def test_a_step_cap_stops_early_in_the_same_schedule(tiny):
    def drafts(**sampling):
        run = run_alone(
            core_of(tiny),
            Job(prompt_of(9), 1, SamplingParams(0, confidence_threshold=0, **sampling)).with_sampling(
                include_drafts=True
            ),
        )
        return [update.confidence for update in run.updates if isinstance(update, CanvasDraft)]

    capped = drafts(step_cap=3)
    assert capped == drafts()[:3]
    assert capped != drafts(max_steps=3)


def denoised(tiny, best, confidence, entropy=1.0, **fields):
    job = changed(Job([1], 99), **fields)
    canvas = Canvas(tiny.denoising.for_job(job), job.sampling, Noise(0, 0, CANVAS, 384), job.sampling.seed_canvas)
    state = CanvasState(torch.zeros(CANVAS, dtype=torch.int32), torch.zeros(CANVAS, 1))
    while not canvas.done:
        canvas.advance(
            CanvasOutput(np.array(best), np.array(confidence), np.full(CANVAS, entropy), np.ones(CANVAS), state)
        )
    return canvas


def test_the_late_threshold_holds_from_the_twelfth_step(tiny):
    late = SamplingParams(late_confidence_threshold=0.05)
    steps = [denoised(tiny, SEED, [1] * 8, entropy, sampling=late).steps for entropy in (0.001, 0.03, 0.06)]
    assert steps == [2, 12, 48]
    assert denoised(tiny, SEED, [1] * 8, 0.03).steps == 48


@pytest.mark.parametrize(
    ("confidence", "fields", "length"),
    [
        ([0.5, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.5], {}, 4),
        ([1, 1, 1, 1, 0.95, 0.95, 0.5, 1], {}, 6),
        ([0.5, 1, 1, 0.5, 1, 1, 1, 0.5], {}, 8),
        ([0.5] * 8, {"entropy": 0}, 8),
        ([0.5] * 8, {"sampling": SamplingParams(max_steps=48)}, 8),
        ([0.5] * 8, {"sampling": SamplingParams(step_cap=5)}, 8),
        ([0.5] * 8, {"seed_canvas": SeedCanvas(SEED)}, 8),
    ],
)
def test_only_a_block_at_the_checkpoints_limit_is_cut_at_its_first_doubtful_repeat(tiny, confidence, fields, length):
    best = [30, 31, 31, 32, 33, 33, 33, 34]
    assert denoised(tiny, best, confidence, **fields).proposal() == best[:length]


def test_a_new_canvas_opens_where_a_block_was_cut(tiny):
    model = replace(tiny, denoising=replace(tiny.denoising, max_steps=2))
    model = replace(model, weights=replace(model.weights, softcap=3.0))  # so that it is never sure
    cut, whole = (run_alone(core_of(model), Job(prompt_of(9), 160, SamplingParams(0, max_steps=n))) for n in (None, 2))
    assert len(cut.tokens) == len(whole.tokens) == 160
    assert len(whole.blocks) == 20
    assert len(cut.blocks) > len(whole.blocks)


def test_branches_share_their_prompt_and_one_pass_and_do_not_see_each_other(tiny, reference):
    branches = tuple(Branch(prompt_of(5 + n, n), SeedCanvas(SEED[n:]), (40, 41 + n)) for n in range(4))
    job = Job(prompt_of(37), 4, branches=branches)
    core = core_of(tiny)
    updates = []
    batches = []
    for each in split(job, updates.append):
        core.add(core.prepare(*each))
    run = core.runner.launch
    core.runner.launch = lambda scheduled, inputs: batches.append(scheduled.requests) or run(scheduled, inputs)
    finish(core)
    assert [[item.encode for item in batch] for batch in batches] == [[38], [5, 6, 7, 8]]
    (block,) = updates
    assert isinstance(block, Block)
    for branch, score in zip(branches, block.scores, strict=True):
        expected = reference_logits(reference, job.tokens + branch.tokens, list(branch.canvas.tokens))[0, 0]
        assert dict(score.top) == pytest.approx(
            {at: expected.log_softmax(-1)[at].item() for at in branch.labels}, abs=1e-3
        )
