from dataclasses import replace

import pytest

from tests.support.checkpoints import WINDOW
from tests.support.driving import Run, core_of, gb_of, job_of, prompt_of, run_alone, run_together


def branch(job, at, seed=9):
    return replace(job, tokens=job.tokens[:at] + prompt_of(10, seed), branch_points=(at,))


@pytest.mark.parametrize("point", [3, WINDOW - 1, WINDOW, 4 * WINDOW])
@pytest.mark.parametrize("chunk", [7, 100])
def test_cached_equals_cold(tiny, point, chunk):
    core = core_of(tiny, prefill_chunk=chunk)
    first = job_of(60, branch_points=(2, point, 55), top_logprobs=0)
    run_alone(core, first)
    cached = run_alone(core, branch(first, point))
    cold = run_alone(core_of(tiny), branch(first, point))
    assert cached.cached == point
    assert cold.cached == 0
    assert cached.tokens == cold.tokens
    assert cached.logprobs == pytest.approx(cold.logprobs, abs=1e-3)


def test_each_turn_goes_on_from_the_one_before(tiny):
    core = core_of(tiny)
    whole = job_of(200)
    for end in range(40, 200, 40):
        job = replace(whole, tokens=whole.tokens[: end + 3], branch_points=(10, end))
        run = run_alone(core, job)
        assert run.cached == end - 40
        assert run.tokens == run_alone(core_of(tiny), job).tokens


def test_requests_share_a_prefixs_pages_and_copy_only_the_one_it_ends_in(tiny):
    core = core_of(tiny)
    first = job_of(420, branch_points=(410,))
    run_alone(core, first)
    assert core.scheduler.kv.pool.cached_only == 9 + 2  # full pages of 51 tokens, and the window's pages of 16
    runs = [Run(core, branch(first, 410, seed)) for seed in range(8)]
    assert len(core.scheduler.schedule().page_copies) == 2 * 8
    assert len({tuple(run.sequence.request.tables[1].pages[:8]) for run in runs}) == 1
    assert core.scheduler.kv.pool.in_use == 11 + 8 * 3


def test_a_conversations_prefixes_share_their_history_and_keep_a_window_each(tiny):
    core = core_of(tiny)
    run_alone(core, job_of(200, branch_points=(64, 128, 192)))
    assert core.load.prefix_bytes == (4 + 3) * core.runner.cache.layout.page_bytes


def test_the_least_recently_used_goes_first(tiny):
    core = core_of(tiny, prefix_cache_gb=gb_of(tiny, pages=5))  # Each prefix has two.
    a, b, c = (job_of(35, seed=seed, branch_points=(30,)) for seed in range(3))
    assert [run_alone(core, job).cached for job in (a, b, a, c, a, b)] == [0, 0, 30, 0, 30, 0]
    run_alone(core, job_of(400, branch_points=(390,)))  # One that could never stay pushes no other out.
    assert run_alone(core, a).cached == 30


def test_salts_do_not_share(tiny):
    core = core_of(tiny)
    job = job_of(35, branch_points=(30,))
    assert [run_alone(core, replace(job, owner=salt)).cached for salt in "aba"] == [0, 0, 30]


@pytest.mark.parametrize(("budget", "cached"), [(1, [0, 50, 50]), (0, [0, 0, 0])])
def test_requests_that_arrive_together_share_one_prefill(tiny, budget, cached):
    job = job_of(50, branch_points=(50,))
    runs = run_together(core_of(tiny, prefill_chunk=16, prefix_cache_gb=budget), [job] * 3)
    assert [run.cached for run in runs] == cached
    assert runs[0].tokens == runs[1].tokens == runs[2].tokens
