"""Causal decoding and scoring against transformers' encoder, in float32."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from serve_app.engine.model import head
from serve_app.engine.scheduling.kv_manager import pages_for
from tests.support.checkpoints import CANVAS, WINDOW
from tests.support.driving import (
    Run,
    assert_same_replies,
    causal_job,
    causal_logits,
    core_of,
    finish,
    job_of,
    run_alone,
    run_together,
)


@pytest.mark.parametrize("length", [1, WINDOW - 1, WINDOW + 1, 100])
def test_greedy_replies_and_their_scores_are_the_encoders(tiny, reference, length):
    job = causal_job(length, 30, temperature=0).with_sampling(top_logprobs=3)
    run = run_alone(core_of(tiny, prefill_chunk=32), job)
    expected = causal_logits(reference, job.tokens + run.tokens)[length - 1 : -1].log_softmax(-1)
    assert run.tokens == expected.argmax(-1).tolist()
    tops = [[logprob for _, logprob in score.top] for block in run.blocks for score in block.scores]
    torch.testing.assert_close(torch.tensor(tops), expected.topk(3).values, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "sampling",
    [
        {"frequency_penalty": 1.5},
        {"presence_penalty": 5},
        {"repetition_penalty": 3},
        {
            "logit_bias": (
                (221, -5.0),
                (40, 5.0),
            )
        },
    ],
)
def test_penalties_and_biases_have_their_usual_meaning(tiny, reference, sampling):
    job = causal_job(60, 60, temperature=0, **sampling)
    tokens = run_alone(core_of(tiny), job).tokens
    given = job.sampling
    assert tokens != run_alone(core_of(tiny), causal_job(60, 60, temperature=0)).tokens
    for index, logits in enumerate(causal_logits(reference, job.tokens + tokens)[59:-1].clone()):
        for token, bias in given.logit_bias:
            logits[token] += bias
        seen = torch.tensor([job.tokens + tokens[:index]])
        logits = RepetitionPenaltyLogitsProcessor(float(given.repetition_penalty))(seen, logits[None])[0]
        for token, count in Counter(tokens[:index]).items():
            logits[token] -= given.frequency_penalty * count + given.presence_penalty
        assert tokens[index] == logits.argmax()


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.5}, {"top_k": 4}, {"top_p": 0.3, "temperature": 0.8}, {"min_p": 0.4}]
)
def test_tokens_are_drawn_from_the_distribution_that_the_settings_describe(tiny, reference, sampling):
    job = causal_job(3, 1, **sampling)
    jobs = [replace(job, sampling=replace(job.sampling, seed=seed)) for seed in range(400)]
    drawn = torch.tensor([run.tokens[0] for run in run_together(core_of(tiny, max_batch_size=50), jobs)])
    plain = causal_logits(reference, job.tokens)[-1:]
    logits = TopKLogitsWarper(job.sampling.top_k or 384)(None, plain / job.sampling.temperature)
    logits = MinPLogitsWarper(job.sampling.min_p)(None, TopPLogitsWarper(job.sampling.top_p)(None, logits))
    expected = logits[0].softmax(-1)
    found = drawn.bincount(minlength=384)
    assert not found[expected == 0].any()
    assert (found / 400 - expected).abs().max() < 0.07 < (plain[0].softmax(-1) - expected).abs().max()


def test_both_decodings_share_a_batch_and_say_what_they_would_alone(tiny):
    jobs = [causal_job(20, 25), job_of(30, seed=1), causal_job(5, 40, seed=2, top_k=5), causal_job(9, seed=3)]
    core = core_of(tiny)
    runs = [Run(core, job) for job in jobs]
    core.step()
    assert core.load.batch_size == 4
    finish(core)
    assert_same_replies(runs, [run_alone(core_of(tiny), job) for job in jobs])


def test_a_reply_ends_at_a_stop_token_and_a_step_is_a_token(tiny):
    job = replace(causal_job(40, 30), branch_points=(40,)).with_sampling(draft_sources=())
    tokens = run_alone(core_of(tiny), job).tokens
    stopping = replace(tiny, denoising=replace(tiny.denoising, stop_tokens=(tokens[7],)))
    core = core_of(stopping, stops=True, prefill_chunk=16)
    for run in (run_alone(core, job), run_alone(core, replace(job, prediction=tuple(tokens)))):
        assert run.tokens == tokens[: tokens.index(tokens[7]) + 1]
        assert run.blocks[-1].finish == "stop"
        assert run.steps == len(run.tokens)


@pytest.mark.parametrize("chunk", [16, 1000])
def test_a_prompts_scores_are_the_encoders_in_tiles_whatever_is_cached(tiny, reference, monkeypatch, chunk):
    job = replace(causal_job(150, 0), branch_points=(70, 150)).with_sampling(prompt_logprobs=2)
    expected = causal_logits(reference, job.tokens)[:-1].log_softmax(-1)
    tokens = torch.tensor(job.tokens[1:])
    own = expected.gather(1, tokens[:, None])
    core = core_of(tiny, prefill_chunk=chunk)
    logits = head.Head.logits
    rows = []
    monkeypatch.setattr(head.Head, "logits", lambda self, hidden: rows.append(len(hidden)) or logits(self, hidden))
    for each in (job, job, replace(job, max_tokens=1).with_sampling(decoding="diffusion")):
        scores = run_alone(core, each).blocks[0].prompt_scores
        torch.testing.assert_close(torch.tensor([score.logprob for score in scores]), own[:, 0], atol=1e-3, rtol=0)
        assert [[token for token, _ in score.top] for score in scores] == expected.topk(2).indices.tolist()
        assert (torch.tensor([score.rank for score in scores]) - (expected > own).sum(-1) - 1).abs().max() <= 1
    assert max(rows) <= head._TILE_ROWS
    assert run_alone(core, replace(job, max_tokens=1).with_sampling(prompt_logprobs=None)).cached == 149


def test_a_prompt_that_is_preempted_while_it_is_scored_has_the_same_scores(tiny):
    job = causal_job(100, 0).with_sampling(prompt_logprobs=0)
    core = core_of(tiny, pages=pages_for(core_of(tiny).runner.groups, 120, CANVAS), prefill_chunk=16)
    run = Run(core, job)
    for _ in range(3):
        core.step()
    core.scheduler._preempt(run.sequence.request)
    finish(core)
    found, expected = ([s.logprob for s in each.blocks[0].prompt_scores] for each in (run, run_alone(core, job)))
    assert found == pytest.approx(expected, abs=1e-3)
