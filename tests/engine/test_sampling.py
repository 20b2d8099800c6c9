"""Each of a request's settings for diffusion, by its effect on the reply."""

from dataclasses import replace

import pytest

from serve_app.jobs import CanvasDraft, Job, SamplingParams
from tests.support.driving import Run, core_of, job_of, prompt_of, run_alone

USUAL = SamplingParams(seed=1, max_steps=3, entropy_bound=99, confidence_threshold=0)


def drafts(tiny, **changes):
    run = run_alone(core_of(tiny), Job(prompt_of(9), 16, replace(USUAL, **changes)).with_sampling(include_drafts=True))
    return [update for update in run.updates if isinstance(update, CanvasDraft)]


@pytest.mark.parametrize("changes", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.01}, {"min_p": 1}])
def test_each_way_to_draw_greedily_gives_the_same_reply_and_not_the_usual_one(tiny, changes):
    found, greedy, usual = ([each.tokens for each in drafts(tiny, **given)] for given in (changes, {"top_k": 1}, {}))
    assert found == greedy
    assert found != usual


def test_the_seed_the_temperature_the_width_and_the_stopping_rules(tiny):
    usual = drafts(tiny)
    assert drafts(tiny) == usual
    assert drafts(tiny, seed=2) != usual
    assert drafts(tiny, temperature=2) != usual
    assert [len(each.tokens) for each in drafts(tiny, canvas_length=4)] == [4] * 12
    assert [each.step for each in drafts(tiny, max_steps=2)] == [1, 2, 1, 2]
    assert sum(drafts(tiny, entropy_bound=0)[0].accepted) == 1
    assert sum(usual[0].accepted) > 1


@pytest.mark.parametrize("size", [1, 3])
def test_max_batch_size(tiny, size):
    core = core_of(tiny, max_batch_size=size)
    for seed in range(5):
        Run(core, job_of(4, seed=seed))
    core.step()
    assert core.load.batch_size == size
    assert core.load.waiting == 5 - size
