"""Memory that runs short, and requests that go wrong beside others."""

from dataclasses import replace

import pytest
import torch

from serve_app.engine.backends import reference_backends
from serve_app.engine.loading.placement import GIB
from serve_app.engine.model.kv_cache import CacheLayout
from serve_app.errors import ContextOverflow
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, core_of, finish, job_of, run_alone, run_together

JOBS = [job_of(30, seed=seed, branch_points=(20,)) for seed in range(4)]


def failing_midway(tiny, fault):
    """Backends whose pass calls `fault(rows)` after the first layer has written its cache."""
    backends = reference_backends(tiny.weights)

    def stack(rows, attend):
        def attend_then_fail(index, *tensors):
            attend(index, *tensors)
            fault(rows)

        return backends.network.stack(rows, attend_then_fail)

    return replace(backends, network=replace(backends.network, stack=stack))


def out_of_memory_above(most_rows):
    def fault(rows):
        if len(rows.hidden) > most_rows:
            raise torch.OutOfMemoryError

    return fault


def budget_for(tiny, tokens):
    return CacheLayout(tiny.weights, CANVAS).request_bytes(tokens) / GIB


@pytest.fixture(scope="module")
def undisturbed(tiny):
    return [run_alone(core_of(tiny), job).tokens for job in JOBS]


def test_what_does_not_fit_waits_its_turn(tiny, undisturbed):
    budget = 2.2 * budget_for(tiny, 50)
    core = core_of(tiny, kv_cache_gb=budget)
    runs, most = [Run(core, job) for job in JOBS], 0
    while core.busy:
        core.step()
        most = max(most, core.load.running)
        assert core.load.reserved_bytes + core.load.prefix_bytes <= budget * GIB
    assert most == 2
    assert [run.tokens for run in runs] == undisturbed
    assert core.load.reserved_bytes == 0


def test_a_reply_is_cut_to_what_fits_and_a_prompt_that_does_not_is_refused(tiny):
    core = core_of(tiny, kv_cache_gb=budget_for(tiny, 40))
    assert len(run_alone(core, job_of(30, max_tokens=999)).tokens) == 10
    with pytest.raises(ContextOverflow, match="40 tokens > 39 maximum"):
        Run(core, job_of(40))


def test_out_of_memory_shrinks_the_batch_and_changes_no_reply(tiny, undisturbed):
    runs = run_together(core_of(tiny, failing_midway(tiny, out_of_memory_above(70))), JOBS)
    assert [run.tokens for run in runs] == undisturbed


def test_out_of_memory_in_the_middle_of_a_reply_changes_nothing(tiny, undisturbed):
    passes = iter(range(1000))

    def fault(rows):
        if next(passes) in (9, 10, 14):
            raise torch.OutOfMemoryError

    assert [run.tokens for run in run_together(core_of(tiny, failing_midway(tiny, fault)), JOBS)] == undisturbed


def test_out_of_memory_shortens_the_chunk(tiny):
    job = job_of(300)
    run = run_alone(core_of(tiny, failing_midway(tiny, out_of_memory_above(100))), job)
    assert run.tokens == run_alone(core_of(tiny), job).tokens


def test_only_a_request_that_cannot_fit_alone_fails(tiny):
    core = core_of(tiny, failing_midway(tiny, out_of_memory_above(25)))
    large, small = run_together(core, [job_of(60), job_of(5)])
    assert "even alone" in large.error.message
    assert len(small.tokens) == 20


def test_an_error_in_one_request_leaves_its_batch_alone(tiny, undisturbed):
    core = core_of(tiny)
    runs = [Run(core, job) for job in JOBS]
    core.step()
    broken = Run(core, replace(JOBS[0], tokens=[10**6] * 30))
    finish(core)
    assert "IndexError" in broken.error.message
    assert [run.tokens for run in runs] == undisturbed


def test_nan_logits_fail_that_request_alone(tiny, undisturbed):
    core = core_of(tiny)
    runs = [Run(core, job) for job in JOBS]
    core.step()
    runs[1].sequence.decoder.canvas.conditioning = torch.full_like(
        runs[1].sequence.decoder.canvas.conditioning, torch.nan
    )
    finish(core)
    assert "NaN" in runs[1].error.message
    assert [run.tokens for run in runs] == [undisturbed[0], [], *undisturbed[2:]]
