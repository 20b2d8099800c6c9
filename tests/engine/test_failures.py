"""Working memory that runs short, and requests that go wrong beside others."""

from dataclasses import replace

import pytest
import torch

from serve_app.engine.kernels.attention import Attention
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.model.head import Head
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, causal_job, core_of, finish, job_of, run_alone, run_together

JOBS = [job_of(30, seed=seed, branch_points=(20,)) for seed in range(4)]


def failing_midway(fault):
    """Backends that call `fault(rows)` in each layer, once it has written its cache."""

    class Failing(Attention):
        def attend(self, queries, cache, metadata, format):
            fault(len(queries))
            return super().attend(queries, cache, metadata)

    return Backends(attention=Failing())


def out_of_memory_above(most_rows):
    def fault(rows):
        if rows > most_rows:
            raise torch.OutOfMemoryError

    return fault


@pytest.fixture(scope="module")
def undisturbed(tiny):
    return [run_alone(core_of(tiny), job).tokens for job in JOBS]


def test_what_does_not_fit_waits_its_turn(tiny, undisturbed):
    core = core_of(tiny, pages=8)
    runs = [Run(core, job) for job in JOBS]
    most = 0
    while core.busy:
        core.step()
        most = max(most, core.load.running)
        assert core.load.request_bytes + core.load.prefix_bytes <= core.load.budget_bytes
    assert most == 2
    assert [run.tokens for run in runs] == undisturbed
    assert core.load.request_bytes == 0


def test_out_of_memory_shrinks_the_batch_and_changes_no_reply(tiny, undisturbed):
    runs = run_together(core_of(tiny, failing_midway(out_of_memory_above(60))), JOBS)
    assert [run.tokens for run in runs] == undisturbed


def test_out_of_memory_in_the_middle_of_a_reply_changes_nothing(tiny, undisturbed):
    layers = iter(range(10_000))

    def fault(rows):
        if next(layers) in (10, 12, 17):
            raise torch.OutOfMemoryError

    assert [run.tokens for run in run_together(core_of(tiny, failing_midway(fault)), JOBS)] == undisturbed


def test_out_of_memory_shortens_the_chunk(tiny):
    job = job_of(300)
    run = run_alone(core_of(tiny, failing_midway(out_of_memory_above(100))), job)
    assert run.tokens == run_alone(core_of(tiny), job).tokens


def test_the_limits_recover_while_the_load_goes_on(tiny):
    most_rows = 2 * CANVAS
    core = core_of(tiny, failing_midway(lambda rows: out_of_memory_above(most_rows)(rows)), max_batch_size=4)
    for seed in range(4):
        Run(core, job_of(3, max_tokens=999, seed=seed, steps=200))
    for _ in range(8):
        core.step()
    assert core.load.batch_size <= 2
    most_rows = 90
    Run(core, job_of(3))
    for _ in range(60):
        core.step()
    assert core.load.batch_size == 4

    limits = core.scheduler.limits
    assert limits.shrink(4, prefill_rows=1000, other_rows=32)
    assert limits.batch_size == 4
    assert limits.prefill_chunk == 500
    for _ in range(50):
        core.step()
    assert limits.prefill_chunk == 2048


def test_only_a_request_that_cannot_fit_alone_fails(tiny):
    core = core_of(tiny, failing_midway(out_of_memory_above(25)))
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


def test_so_does_an_error_on_a_decoders_own_thread(tiny, undisturbed, monkeypatch):
    monkeypatch.setattr(Head, "scores", lambda *inputs: 1 / 0)
    broken, *runs = run_together(core_of(tiny), [job_of(5, top_logprobs=0), *JOBS])
    assert "ZeroDivisionError" in broken.error.message
    assert [run.tokens for run in runs] == undisturbed


def test_nan_logits_fail_that_request_alone(tiny, undisturbed):
    core = core_of(tiny)
    runs = [Run(core, job) for job in JOBS]
    core.step()
    with torch.inference_mode():
        runs[1].sequence.decoder.next_input.state.conditioning.fill_(torch.nan)
    finish(core)
    assert "NaN" in runs[1].error.message
    assert [run.tokens for run in runs] == [undisturbed[0], [], *undisturbed[2:]]


def test_nan_logits_fail_a_causal_request_or_a_scored_one(tiny):
    weights = replace(tiny.weights, embedding=tiny.weights.embedding.index_fill(0, torch.tensor([7]), torch.nan))
    jobs = [causal_job(5), causal_job(5, temperature=0), causal_job(5, 0).with_sampling(prompt_logprobs=0)]
    assert all("NaN" in str(run.error) for run in run_together(core_of(replace(tiny, weights=weights)), jobs))
