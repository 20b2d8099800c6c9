"""The scheduler's exact decisions, without a model. Unless a test says otherwise a page holds one token."""

import pytest

from serve_app.engine.scheduling.kv_manager import KVManager
from serve_app.engine.scheduling.limits import SchedulerLimits
from serve_app.engine.scheduling.page_table import CacheGroup
from serve_app.engine.scheduling.request import Request
from serve_app.engine.scheduling.scheduler import Scheduler
from serve_app.jobs import DecodedImage, Job, PlacedImage
from serve_app.utils.fairness import Member, is_below_share

CANVAS = 4


def scheduler_of(pages=200, batch=4, chunk=100, for_prefixes=999):
    return Scheduler(SchedulerLimits(batch, chunk, 256), KVManager([CacheGroup(1)], pages, for_prefixes))


def added(scheduler, length, token=7, lookahead=CANVAS, **fields):
    request = Request(Job([token] * length, 99, **fields))
    request.lookahead = lookahead
    scheduler.add(request)
    return request


def run_pass(scheduler):
    """For each request, how many tokens it encodes and whether it predicts."""
    output = scheduler.schedule()
    scheduler.advance(output)
    return {item.request: (item.encode, item.predict) for item in output.requests}


def cached_tokens(scheduler, length, **fields):
    request = added(scheduler, length, **fields)
    encoded, _ = run_pass(scheduler)[request]
    scheduler.remove(request)
    return length - encoded


def image_at(start, digest=b"a"):
    return (PlacedImage(start, DecodedImage(b"", 0, 0, 6, digest)),)


def test_a_prompt_gets_half_the_chunk_while_another_request_streams():
    scheduler = scheduler_of(chunk=12)
    stream = added(scheduler, 2)
    run_pass(scheduler)
    long = added(scheduler, 50)
    assert run_pass(scheduler) == {stream: (0, True), long: (6, False)}
    scheduler.remove(stream)
    assert run_pass(scheduler) == {long: (12, False)}


def test_a_chunk_takes_an_image_whole_or_stops_before_it():
    scheduler = scheduler_of(chunk=5)
    request = added(scheduler, 20, images=image_at(3))
    assert run_pass(scheduler) == {request: (9, False)}

    scheduler = scheduler_of(pages=24)
    stream = added(scheduler, 4)
    request = added(scheduler, 12, images=image_at(5))
    request.ready = False
    run_pass(scheduler)
    stream.tokens.extend([7] * 8)  # Its pages leave the other enough for only half of the image.
    request.ready = True
    assert run_pass(scheduler)[request] == (5, False)


@pytest.mark.parametrize(("pages", "running"), [(19, 1), (20, 2)])
def test_a_request_starts_as_soon_as_there_are_pages_for_everyones_next_step(pages, running):
    scheduler = scheduler_of(pages)
    added(scheduler, 5), added(scheduler, 7)
    assert len(run_pass(scheduler)) == running


def test_the_pages_of_a_choice_that_gives_way_count_towards_the_newcomers():
    scheduler = scheduler_of(pages=20, batch=2)
    first, _ = (added(scheduler, 6, request_id="many") for _ in range(2))
    run_pass(scheduler)
    newcomer = added(scheduler, 6, token=8)
    assert list(run_pass(scheduler)) == [first, newcomer]


def test_a_request_that_ran_out_of_pages_waits_until_another_has_finished():
    scheduler = scheduler_of(pages=16, for_prefixes=0)
    older = added(scheduler, 4)
    newer = added(scheduler, 4)
    run_pass(scheduler)
    older.lookahead = CANVAS + 1
    assert run_pass(scheduler) == {older: (0, True)}
    newer.lookahead = 1  # It would fit now.
    assert list(run_pass(scheduler)) == [older]
    scheduler.remove(older)
    assert run_pass(scheduler) == {newer: (4, True)}


def test_the_part_of_a_draft_that_is_kept_is_not_encoded_again():
    scheduler = scheduler_of()
    request = added(scheduler, 5, lookahead=0)
    request.draft_length = 3
    run_pass(scheduler)
    request.tokens.extend([7] * 3)
    scheduler.keep_draft(request, 2)
    assert run_pass(scheduler) == {request: (1, True)}


def test_a_pass_that_ran_out_of_memory_costs_one_request_its_place():
    scheduler = scheduler_of()
    requests = [added(scheduler, 2) for _ in range(4)]
    assert scheduler.relieve(scheduler.schedule())
    assert scheduler.running == requests[:3]


def test_the_limits_grow_back_by_one_place_and_a_doubled_chunk_every_sixteen_passes():
    limits = SchedulerLimits(8, 2048, 256)
    seen = []
    limits.shrink(1, prefill_rows=400, other_rows=0), limits.shrink(3, prefill_rows=0, other_rows=99)
    for _ in range(32):
        limits.succeeded()
        seen.append((limits.batch_size, limits.prefill_chunk))
    assert seen == [(2, 200)] * 15 + [(3, 400)] * 16 + [(4, 800)]


def test_a_whole_prompt_may_come_from_the_cache_but_not_the_token_that_a_causal_pass_predicts_from():
    scheduler = scheduler_of()
    assert [cached_tokens(scheduler, 10, branch_points=(6, 10)) for _ in range(2)] == [0, 10]
    assert cached_tokens(scheduler, 10, lookahead=0) == 6


@pytest.mark.parametrize("other", [{"owner": "b"}, {"adapter": "sql"}, {"images": image_at(1, b"b")}])
def test_a_prefix_is_only_for_the_same_key_adapter_and_images(other):
    scheduler = scheduler_of()
    usual = {"branch_points": (8,), "images": image_at(1)}
    assert [cached_tokens(scheduler, 10, **fields) for fields in (usual, usual | other, usual)] == [0, 0, 8]


def test_a_prefix_is_still_found_when_another_of_its_length_has_been_evicted():
    scheduler = scheduler_of(for_prefixes=16)
    found = [cached_tokens(scheduler, 10, token=token, branch_points=(8,)) for token in (1, 2, 3, 2, 1)]
    assert found == [0, 0, 0, 8, 0]


def test_a_hit_renews_the_system_turn_and_the_longest_prefix_but_not_those_between():
    scheduler = scheduler_of()
    cached_tokens(scheduler, 10, branch_points=(2, 4, 6))
    cached_tokens(scheduler, 10)
    assert [prefix.length for prefix in scheduler.kv.prefixes] == [4, 2, 6]


def test_a_branch_point_at_which_a_request_was_preempted_stays_when_it_leaves():
    scheduler = scheduler_of()
    request = added(scheduler, 8, branch_points=(8,))
    run_pass(scheduler)
    scheduler.kv.prefixes.discard(request.branch_keys[0])
    scheduler.kv.detach(request, keep_progress=True)
    scheduler.remove(request)
    assert cached_tokens(scheduler, 10) == 8


@pytest.mark.parametrize(("window", "span", "pages"), [(None, 4, 25), (9, 4, 4), (9, 5, 5), (200, 4, 25)])
def test_the_most_pages_that_a_window_and_a_span_can_touch(window, span, pages):
    assert CacheGroup(4, window).pages_at_peak(100, span) == pages


@pytest.mark.parametrize(
    ("member", "holders", "is_below"),
    [
        ("ax", "ax ax ax", True),
        ("ax", "ax ax ax ax", False),
        ("ay", "ax ax ax ay", True),
        ("ay", "ax ax ay ay", False),
        ("bz", "ax ax ax bz", True),
        ("bz", "ax ay bz bz", False),
    ],
)
def test_a_share_is_an_even_part_for_each_key_and_within_it_for_each_request(member, holders, is_below):
    asking, *others = (Member(name[0], name) for name in (member, *holders.split()))
    assert is_below_share(asking, others, places=4) == is_below


def test_each_request_that_lacks_pages_may_be_overtaken_while_those_that_it_found_are_running():
    scheduler = scheduler_of(pages=30)
    first = added(scheduler, 6)
    large = added(scheduler, 25)
    second = added(scheduler, 6)
    assert list(run_pass(scheduler)) == [first, second]
    scheduler.remove(large), scheduler.remove(first)
    added(scheduler, 25)
    small = added(scheduler, 2)
    assert list(run_pass(scheduler)) == [second, small]
