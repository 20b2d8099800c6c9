"""The paged cache, through the whole engine."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from serve_app.engine.model import kv_cache
from serve_app.engine.scheduling.kv_manager import pages_for
from serve_app.errors import ContextOverflow
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, assert_same_replies, core_of, finish, job_of, run_alone, run_together


def holding_one(model, tokens, **options):
    return core_of(model, pages=pages_for(core_of(model).runner.groups, tokens, CANVAS), **options)


def test_six_requests_with_a_huge_limit_run_at_once_in_a_cache_that_holds_one(tiny):
    model = replace(tiny, weights=replace(tiny.weights, context_length=40_000))
    core = holding_one(model, 30_020)
    assert 30_020 <= core.capacity() < 30_100
    runs = [Run(core, job_of(20, max_tokens=30_000, seed=seed, steps=1)) for seed in range(6)]
    for _ in range(5):
        core.step()
    assert [len(run.blocks) for run in runs] == [5] * 6


def test_a_request_takes_pages_as_it_grows_and_returns_those_that_leave_its_window(tiny):
    core = core_of(tiny)
    run = Run(core, job_of(5, max_tokens=400, steps=1))
    held = []
    while not run.blocks or not run.blocks[-1].finish:
        held.append([len(table.pages) for table in run.sequence.request.tables])
        core.step()
    sliding, full = zip(*held[1:], strict=True)
    assert max(sliding) <= 3
    assert full[0] == 1
    assert full[-1] == 8
    assert core.load.request_bytes == 0


def test_the_newest_request_is_preempted_and_says_the_same(tiny):
    jobs = [job_of(30, max_tokens=150, seed=seed, steps=2, top_logprobs=0, include_drafts=True) for seed in range(3)]
    core = holding_one(tiny, 300)
    preempted = []
    runs = [Run(core, job) for job in jobs]
    core.step()
    assert core.load.running == 3
    while core.busy:
        core.step()
        preempted += [index for index, run in enumerate(runs) if run.sequence.request in core.scheduler.waiting]
    assert preempted[0] == 2
    assert 0 not in preempted
    alone = [run_alone(core_of(tiny), job) for job in jobs]
    assert_same_replies(runs, alone)
    assert [len(run.updates) for run in runs] == [len(run.updates) for run in alone]  # No step was taken twice.


def test_cached_prefixes_go_before_any_request_does(tiny):
    core = holding_one(tiny, 300)
    old = job_of(200, max_tokens=1, seed=9, branch_points=(190,))
    run_alone(core, old)
    runs = [Run(core, job_of(20, max_tokens=60, seed=seed, steps=1)) for seed in range(2)]
    while core.busy:
        core.step()
        assert core.load.waiting == 0
    assert [len(run.tokens) for run in runs] == [60, 60]
    assert run_alone(core, old).cached == 0


JOBS = [
    job_of(length, max_tokens=30, seed=seed, steps=2, top_logprobs=0, branch_points=(7, length - 2))
    for length, seed in ((10, 0), (45, 0), (31, 0), (26, 1), (10, 0))
]


@pytest.fixture(scope="module")
def undisturbed(tiny):
    return [run_alone(core_of(tiny), job) for job in JOBS]


@settings(max_examples=12)
@given(st.sampled_from([1, 3, 16]), st.integers(0, 12), st.sampled_from([5, 16, 100]), st.permutations(range(5)))
def test_no_reply_depends_on_the_size_of_a_page_the_cache_or_a_chunk(tiny, undisturbed, page_size, spare, chunk, order):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kv_cache, "_SMALLEST_PAGE", page_size)
        core = core_of(tiny, pages=pages_for(core_of(tiny).runner.groups, 75, CANVAS) + spare, prefill_chunk=chunk)
    assert_same_replies(run_together(core, [JOBS[index] for index in order]), [undisturbed[index] for index in order])


def test_a_reply_is_cut_to_what_fits_and_a_prompt_that_does_not_is_refused(tiny):
    core = holding_one(tiny, 43)
    assert len(run_alone(core, job_of(33, max_tokens=999)).tokens) == 10
    with pytest.raises(ContextOverflow, match="43 tokens > 42 maximum"):
        Run(core, job_of(43))


class Allocations(TorchDispatchMode):
    """The shapes of the tensors that operations make, apart from views and in-place results."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            inputs = [each.untyped_storage().data_ptr() for each in args if isinstance(each, torch.Tensor)]
            self.shapes += [] if result.untyped_storage().data_ptr() in inputs else [result.shape]
        return result


def test_a_long_prompt_makes_no_prompt_by_prompt_mask(tiny):
    core = core_of(tiny, prefill_chunk=4000)
    run = Run(core, job_of(4000))
    with Allocations() as made:
        core.step()
    assert max(shape.numel() for shape in made.shapes) <= 256 * 4000
    finish(core)
    assert len(run.tokens) == 20
