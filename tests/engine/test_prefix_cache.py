from dataclasses import replace

import pytest

from serve_app.engine.loading.placement import GIB
from serve_app.engine.model.kv_cache import CacheLayout
from serve_app.engine.model.weights import tensors_in
from tests.support.checkpoints import CANVAS, WINDOW
from tests.support.driving import core_of, job_of, prompt_of, run_alone, run_together


def branch(job, at, seed=9):
    return replace(job, tokens=job.tokens[:at] + prompt_of(10, seed), branch_points=(at,))


@pytest.mark.parametrize("point", [3, WINDOW - 1, WINDOW, 4 * WINDOW])
@pytest.mark.parametrize("chunk", [7, 100])
def test_cached_equals_cold(tiny, point, chunk):
    core, first = core_of(tiny, prefill_chunk=chunk), job_of(60, branch_points=(2, point, 55), top_logprobs=0)
    run_alone(core, first)
    cached, cold = run_alone(core, branch(first, point)), run_alone(core_of(tiny), branch(first, point))
    assert (cached.cached, cold.cached) == (point, 0)
    assert cached.tokens == cold.tokens
    assert cached.logprobs == pytest.approx(cold.logprobs, abs=1e-3)


def test_each_turn_goes_on_from_the_one_before(tiny):
    core, whole = core_of(tiny), job_of(200)
    for end in range(40, 200, 40):
        job = replace(whole, tokens=whole.tokens[: end + 3], branch_points=(10, end))
        run = run_alone(core, job)
        assert run.cached == end - 40
        assert run.tokens == run_alone(core_of(tiny), job).tokens


def test_counted_bytes_are_the_tensors_bytes_with_history_shared(tiny):
    core = core_of(tiny)
    run_alone(core, job_of(90, branch_points=(5, 40, 80)))
    snapshots = core._prefixes._snapshots.values()
    segments = {segment for snapshot in snapshots for segment in (snapshot.window, *snapshot.history)}
    held = sum(tensor.nbytes for segment in segments for tensor in tensors_in(list(segment.layers.values())))
    layout = CacheLayout(tiny.weights, CANVAS)
    assert core.load.prefix_bytes == held == layout.history_bytes(80) + sum(map(layout.window_bytes, (5, 40, 80)))


def test_the_least_recently_used_goes_first(tiny):
    layout = CacheLayout(tiny.weights, CANVAS)
    budget = 2.5 * (layout.history_bytes(30) + layout.window_bytes(30))
    core = core_of(tiny, prefix_cache_gb=budget / GIB)
    a, b, c = (job_of(35, seed=seed, branch_points=(30,)) for seed in range(3))
    assert [run_alone(core, job).cached for job in (a, b, a, c, a, b)] == [0, 0, 30, 0, 30, 0]
    assert core.load.prefix_bytes <= budget


def test_salts_do_not_share(tiny):
    core, job = core_of(tiny), job_of(35, branch_points=(30,))
    assert [run_alone(core, replace(job, cache_salt=salt)).cached for salt in "aba"] == [0, 0, 30]


@pytest.mark.parametrize(("budget", "cached"), [(1, [0, 50, 50]), (0, [0, 0, 0])])
def test_requests_that_arrive_together_share_one_prefill(tiny, budget, cached):
    job = job_of(50, branch_points=(50,))
    runs = run_together(core_of(tiny, prefill_chunk=16, prefix_cache_gb=budget), [job] * 3)
    assert [run.cached for run in runs] == cached
    assert runs[0].tokens == runs[1].tokens == runs[2].tokens
