"""Freezing, and the temperature that follows the entropy, beside plain loops over transformers' logits."""

import math
from dataclasses import replace

import pytest
import torch

from serve_app.engine.decoding.canvas import Noise
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.cooling import cool
from serve_app.engine.startup import record_graphs
from serve_app.jobs import CanvasDraft, Job, SamplingParams, SeedCanvas
from tests.support.checkpoints import CANVAS, TINY
from tests.support.driving import assert_same_replies, causal_job, core_of, job_of, prompt_of, run_alone, run_together

PROMPT = prompt_of(20)
STEPS = 12


@torch.no_grad()
def logits_of(reference, canvas, conditioning):
    tokens = {"input_ids": torch.tensor([PROMPT]), "decoder_input_ids": torch.tensor([canvas])}
    return reference(**tokens, self_conditioning_logits=conditioning).logits


def entropies(logits):
    return torch.distributions.Categorical(logits=logits[0].double()).entropy().tolist()


def surest(entropy, positions, bound):
    """Those of lowest entropy within the bound, and at least one."""
    accepted = []
    for position in sorted(positions, key=entropy.__getitem__):
        if sum(entropy[each] for each in accepted) > bound:
            break
        accepted.append(position)
    return accepted


def by_freezing(reference, seed, bound, limit):
    """The best guess after each step."""
    noise = Noise(seed, len(PROMPT), CANVAS, TINY["vocab_size"])
    fixed = {}
    logits = None
    guesses = []
    while len(fixed) < CANVAS and len(guesses) < limit:
        canvas = [fixed.get(at, token) for at, token in enumerate(noise.tokens().tolist())]
        noise.uniforms()
        logits = logits_of(reference, canvas, logits) / (0.8 - 0.4 * len(guesses) / limit)
        best = logits[0].argmax(-1).tolist()
        for at in surest(entropies(logits), set(range(CANVAS)) - set(fixed), bound):
            fixed[at] = best[at]
        guesses.append([fixed.get(at, token) for at, token in enumerate(best)])
    return guesses


def by_entropy(reference, seed, bound):
    """Each step's best tokens, their probabilities, and its temperature."""
    noise = Noise(seed, len(PROMPT), CANVAS, TINY["vocab_size"])
    kept = {}
    logits = None
    for step in range(STEPS):
        canvas = [kept.get(at, token) for at, token in enumerate(noise.tokens().tolist())]
        raw = logits_of(reference, canvas, logits)
        normalised = [each / math.log(TINY["vocab_size"]) for each in entropies(raw)]
        still_open = [normalised[at] for at in range(CANVAS) if at not in kept] or normalised
        mean = sum(still_open) / len(still_open)
        if step == 0:
            first = mean
            temperature = 0.8
        temperature = min(temperature, 0.5 + 0.3 * math.sqrt(mean / first))
        logits = raw / temperature
        probs = logits[0].double().softmax(-1)
        drawn = (probs.cumsum(-1) <= torch.tensor(noise.uniforms())[:, None]).sum(-1).tolist()
        kept = {at: drawn[at] for at in surest(entropies(logits), range(CANVAS), bound)}
        yield probs.argmax(-1).tolist(), probs.amax(-1).tolist(), temperature


def one_block(seed, **sampling):
    return Job(PROMPT, CANVAS, SamplingParams(seed=seed, include_drafts=True, **{"max_steps": STEPS} | sampling))


def drafts_of(run):
    return [update for update in run.updates if isinstance(update, CanvasDraft)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("bound", "limit"), [(0, STEPS), (2, STEPS), (100, STEPS), (0, 3)])
def test_freezing_follows_its_description(tiny, reference, seed, bound, limit):
    expected = by_freezing(reference, seed, bound, limit)
    run = run_alone(core_of(tiny), one_block(seed, freeze=True, entropy_bound=bound, max_steps=limit))
    assert [draft.tokens for draft in drafts_of(run)] == expected
    assert run.tokens == expected[-1]
    assert run.blocks[0].converged == (limit == STEPS)


def test_a_step_cap_holds_under_freezing(tiny):
    assert run_alone(core_of(tiny), one_block(0, freeze=True, entropy_bound=0, step_cap=2)).steps == 2


def test_a_frozen_position_keeps_the_confidence_that_it_was_accepted_with(tiny):
    first, *_, last = drafts_of(run_alone(core_of(tiny), one_block(0, freeze=True, entropy_bound=0)))
    assert last.confidence[first.accepted.index(True)] == first.confidence[first.accepted.index(True)]


def test_pins_count_as_frozen(tiny):
    seed = SeedCanvas(tuple(prompt_of(CANVAS, 5)), pinned=(1, 2, 6))
    run = run_alone(core_of(tiny), one_block(0, freeze=True, entropy_bound=0, seed_canvas=seed))
    assert run.steps == CANVAS - 3
    assert [run.tokens[at] for at in seed.pinned] == [seed.tokens[at] for at in seed.pinned]


@pytest.mark.parametrize(("seed", "bound"), [(3, None), (1, 3), (2, 100)])
def test_the_temperature_that_follows_the_entropy_follows_its_description(tiny, reference, seed, bound):
    tokens, confidence, temperatures = zip(*by_entropy(reference, seed, bound or 0.12), strict=True)
    job = one_block(seed, temperature_schedule="entropy", entropy_bound=bound, confidence_threshold=0)
    drafts = drafts_of(run_alone(core_of(tiny), job))
    assert temperatures[-1] < 0.795
    assert tuple(draft.tokens for draft in drafts) == tokens
    torch.testing.assert_close([draft.confidence for draft in drafts], list(confidence), atol=1e-3, rtol=0)


def test_that_schedule_brings_the_bound_that_it_was_trained_with(tiny):
    assert tiny.denoising.for_job(one_block(0, temperature_schedule="entropy")).entropy_bound == 0.12


def test_a_canvas_cools_by_its_own_open_positions_and_never_warms_again():
    entropy = torch.tensor([1.0, 9.0, 4.0, 4.0, 0.0, 0.0, torch.nan])
    was_accepted = torch.tensor([False, True, False, False, True, True, False])
    last = torch.tensor([[4, 0.8]] * 2 + [[4, 0.6]] * 2 + [[4, 0.7]] * 2 + [[0, 0]])
    starts = torch.tensor([0, 0, 2, 2, 4, 4, 6])
    cooling = cool(entropy, was_accepted, last, starts, starts + 2, max_width=4)
    assert cooling[:6, 1].tolist() == pytest.approx([0.65] * 2 + [0.6] * 2 + [0.5] * 2)


def mixed_jobs():
    rules = [
        {},
        {"freeze": True},
        {"temperature_schedule": "entropy"},
        {"freeze": True, "temperature_schedule": "entropy"},
    ]
    jobs = [job_of(9 + n, 12 + 4 * n, seed=n, steps=5, top_logprobs=0, **rule) for n, rule in enumerate(rules)]
    return [*jobs, causal_job(7, 30, freeze=True, temperature_schedule="entropy", top_logprobs=0)]


@pytest.mark.parametrize("setting", ["linear", "entropy"])
def test_the_rules_share_a_pass_and_its_graph_and_change_nobody_elses_reply(tiny, setting):
    backends = Backends()
    for backend in vars(backends).values():
        backend.capturable = True
    core = core_of(tiny, backends, temperature_schedule=setting)
    with torch.inference_mode():
        record_graphs(core.runner, lambda step: step, "triton")
    replay = core.runner.graphs.replay
    replayed = []
    core.runner.graphs.replay = lambda given: replayed.append(given.follows_entropy) or replay(given)
    alone = [run_alone(core_of(tiny), job) for job in mixed_jobs()]
    assert_same_replies(run_together(core, mixed_jobs()), alone)
    assert any(replayed) == (setting == "entropy")


def test_causal_drafts_are_made_as_usual_under_either_rule(tiny):
    *_, job = mixed_jobs()
    plain = replace(job, sampling=replace(job.sampling, freeze=None, temperature_schedule=None))
    assert run_alone(core_of(tiny), job).steps == run_alone(core_of(tiny), plain).steps
