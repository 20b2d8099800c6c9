"""Who gets the batch's places, and the chunk's tokens."""

import threading
from dataclasses import replace

import pytest

from serve_app.engine.decoding.grammar import GrammarMatcher
from serve_app.engine.model.head import Head
from serve_app.engine.scheduling.kv_manager import pages_for
from serve_app.jobs import Constraint
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, assert_same_replies, core_of, finish, job_of, run_alone

SMALL = job_of(4, max_tokens=CANVAS, steps=2)


def choices(count, request_id="many", max_tokens=80, **fields):
    job = job_of(20, max_tokens, steps=2, branch_points=(20,), request_id=request_id, **fields)
    return [replace(job, sampling=replace(job.sampling, seed=seed)) for seed in range(count)]


def started(core, jobs, steps=3):
    runs = [Run(core, job) for job in jobs]
    for _ in range(steps):
        core.step()
    return runs


def steps_until_done(core, run):
    steps = 0
    while not (run.blocks and run.blocks[-1].finish):
        core.step()
        steps += 1
    return steps


def test_a_long_prompt_gets_its_share_however_many_short_ones_come(tiny):
    core = core_of(tiny, prefill_chunk=32)
    long = Run(core, job_of(160, max_tokens=1, steps=1))
    for seed in range(45):
        Run(core, job_of(32, max_tokens=1, seed=seed, steps=1))
        before = long.sequence.request.encoded
        core.step()
        if long.blocks:
            break
        assert long.sequence.request.encoded - before >= 32 // core.load.batch_size
    assert long.blocks


def test_prompts_share_the_chunk_evenly_and_pass_on_what_they_do_not_need(tiny):
    runs = started(core_of(tiny, prefill_chunk=40), [job_of(length, seed=length) for length in (200, 4, 100)], steps=1)
    assert [run.sequence.request.encoded for run in runs] == [18, 4, 18]


@pytest.mark.parametrize("prefix_cache_gb", [None, 0])
def test_a_small_request_takes_a_place_from_sixteen_choices_which_say_the_same(tiny, prefix_cache_gb):
    core = core_of(tiny, prefix_cache_gb=prefix_cache_gb)
    jobs = choices(16, max_tokens=24, top_logprobs=0)
    runs = started(core, jobs)
    assert core.load.running == 8
    assert steps_until_done(core, Run(core, SMALL)) == 2
    finish(core)
    assert_same_replies(runs[6:9], [run_alone(core_of(tiny), job) for job in jobs[6:9]])


def test_a_choice_that_gave_way_finds_its_pages_again(tiny):
    core = core_of(tiny, max_batch_size=2)
    _, second = started(core, choices(2), steps=9)
    encoded = second.sequence.request.encoded
    steps_until_done(core, Run(core, SMALL))
    assert second.sequence.request in core.scheduler.waiting
    core.scheduler.schedule()
    assert encoded > 20
    assert second.sequence.request.encoded == encoded


def test_choices_give_up_their_pages_too(tiny):
    core = core_of(tiny, pages=2 * pages_for(core_of(tiny).runner.groups, 100, CANVAS))
    started(core, choices(8), steps=6)
    assert core.load.running < 8
    assert steps_until_done(core, Run(core, job_of(90, max_tokens=CANVAS, steps=2))) <= 4


def test_with_one_place_requests_take_turns_with_choices(tiny):
    core = core_of(tiny, max_batch_size=1)
    runs = started(core, choices(16, max_tokens=CANVAS), steps=1)
    steps_until_done(core, Run(core, SMALL))
    assert sum(bool(run.blocks) for run in runs) <= 2


def test_keys_share_the_batch_before_their_requests_do(tiny):
    core = core_of(tiny)
    started(core, [job_of(5, max_tokens=80, seed=seed, owner="a") for seed in range(12)])
    started(core, [*choices(5, "x", owner="b"), *choices(5, "y", owner="b")])
    places = sorted(each.owner + (each.group[1] if each.owner == "b" else "") for each in core.scheduler.running)
    assert places == ["a"] * 4 + ["bx"] * 2 + ["by"] * 2


def test_equal_requests_keep_their_places_and_start_in_order(tiny):
    core = core_of(tiny, max_batch_size=2)
    runs = [Run(core, job_of(5, max_tokens=CANVAS * (1 + seed % 2), seed=seed)) for seed in range(5)]
    order = []
    while core.busy:
        core.step()
        order += [run for run in runs if run.sequence.request in core.scheduler.running and run not in order]
        assert not any(run.sequence.request in core.scheduler.waiting for run in order)
    assert order == runs


@pytest.mark.parametrize(("slow", "method"), [(GrammarMatcher, "best_allowed"), (Head, "scores")])
def test_the_batch_goes_on_while_one_request_is_finished_on_another_thread(tiny, monkeypatch, slow, method):
    first = run_alone(core_of(tiny), job_of(5, steps=1)).tokens[0]
    model = replace(tiny, denoising=replace(tiny.denoising, stop_tokens=(first,)))  # It wants to stop at once.
    job = job_of(5, steps=1, constraint=Constraint('start: "abc"'), top_logprobs=0)
    expected = run_alone(core_of(model, stops=True), job)
    entered = threading.Event()
    release = threading.Event()
    right = getattr(slow, method)
    monkeypatch.setattr(slow, method, lambda *inputs: entered.set() or (release.wait(60) and right(*inputs)))

    core = core_of(model, stops=True)
    held, leaving, other = started(core, [job, job, job_of(9, max_tokens=1, seed=1, steps=9)], steps=1)
    assert entered.wait(60)
    assert steps_until_done(core, other) == 8
    core.remove(leaving.sequence)
    assert not held.blocks
    release.set()
    finish(core)
    assert_same_replies([held], [expected])
    assert len(held.tokens) == 4
    assert leaving.updates == []


def test_a_request_that_lacks_pages_is_overtaken_but_not_for_ever(tiny):
    core = core_of(tiny, pages=pages_for(core_of(tiny).runner.groups, 400, CANVAS))
    started(core, [job_of(250, max_tokens=40, steps=2)])
    large = Run(core, job_of(380, max_tokens=1, seed=1, steps=1))
    assert steps_until_done(core, Run(core, SMALL)) == 2
    assert not large.blocks
    for seed in range(60):
        Run(core, job_of(30, max_tokens=24, seed=seed, steps=2))
        core.step()
    assert large.blocks


def test_nobody_gives_way_to_a_request_that_could_not_start_even_then(tiny):
    core = core_of(tiny, pages=pages_for(core_of(tiny).runner.groups, 600, CANVAS))
    started(core, [job_of(250, max_tokens=80, steps=2), *choices(3)])
    assert core.load.running == 4
    started(core, [job_of(580, max_tokens=1, seed=1)], steps=1)
    assert core.load.running == 4
    assert core.load.waiting == 1


@pytest.mark.parametrize("leaves", [False, True])
def test_what_a_preempted_request_cached_goes_when_it_is_of_no_more_use(tiny, leaves):
    core = core_of(tiny, max_batch_size=2)
    _, second = started(core, choices(2), steps=9)
    started(core, [SMALL], steps=1)
    assert len(list(core.scheduler.kv.prefixes)) == 2
    if leaves:
        core.remove(second.sequence)
    finish(core)
    assert [prefix.length for prefix in core.scheduler.kv.prefixes] == [20]


def test_keys_may_use_the_same_request_id(tiny):
    core = core_of(tiny, max_batch_size=4)
    started(core, [*choices(3, "same", owner="a"), *choices(1, "same", owner="b")])
    assert len({each.group for each in core.scheduler.running}) == 2
