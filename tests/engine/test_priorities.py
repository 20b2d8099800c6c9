"""How one key's places are shared between its users, and between urgent and background work."""

import random

import pytest

from serve_app.utils.fairness import MOST_OVERTAKES, FairQueue, Member, is_below_share
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, assert_same_replies, core_of, finish, job_of, run_alone


def long_jobs(count, **fields):
    return [job_of(10, 6 * CANVAS, seed, steps=2, **fields) for seed in range(count)]


def stepped(core, jobs):
    runs = [Run(core, job) for job in jobs]
    core.step()
    return runs


def running(core):
    return [(request.owner, request.user[-1], request.priority) for request in core.scheduler.running]


def test_a_user_takes_half_the_places_from_another_of_the_same_key(tiny):
    core = core_of(tiny, max_batch_size=4)
    stepped(core, long_jobs(8, user="ann"))
    stepped(core, long_jobs(8, user="bo"))
    assert sorted(user for _, user, _ in running(core)) == ["ann", "ann", "bo", "bo"]


def test_many_users_or_a_high_priority_get_a_key_no_more_than_its_share(tiny):
    core = core_of(tiny, max_batch_size=4)
    stepped(core, long_jobs(4, owner="quiet", priority=9))
    stepped(core, [job for name in "abcdef" for job in long_jobs(1, owner="gateway", user=name, priority=-9)])
    assert sorted(owner for owner, _, _ in running(core)) == ["gateway", "gateway", "quiet", "quiet"]


def test_background_work_gives_up_its_places_at_once_and_says_the_same(tiny):
    core = core_of(tiny, max_batch_size=2)
    jobs = long_jobs(2, priority=1)
    background = stepped(core, jobs)
    stepped(core, long_jobs(2))
    assert [priority for _, _, priority in running(core)] == [0, 0]
    finish(core)
    assert_same_replies(background, [run_alone(core_of(tiny), job) for job in jobs])


@pytest.mark.parametrize("batch_size", [1, 3])
def test_background_work_ends_though_urgent_work_never_does(tiny, batch_size):
    core = core_of(tiny, max_batch_size=batch_size)
    urgent = stepped(core, [job_of(4, 1, seed, steps=2) for seed in range(80)])
    (background,) = stepped(core, long_jobs(1, priority=1))
    while not (background.blocks and background.blocks[-1].finish):
        core.step()
    served_meanwhile = sum(bool(run.blocks) for run in urgent)
    assert MOST_OVERTAKES <= served_meanwhile < 40


@pytest.mark.parametrize("places", [1, 4])
def test_every_level_moves_and_urgent_work_keeps_most_turns(places):
    choose = random.Random(0)
    queue = FairQueue()
    for priority in (0, 1, 2) * 50:
        queue.append(Member("key", priority=priority))
    holders = []
    served = []
    for _ in range(300):
        if len(holders) == places:
            holders.pop(choose.randrange(places))
        (member,) = queue.next_of_each_owner(holders)
        queue.serve(member)
        holders.append(member)
        served.append(member.priority)
        queue.append(Member("key", priority=member.priority))
        assert sum(each.is_promoted for each in holders) <= 1
    assert served.count(0) > 260
    assert min(served.count(1), served.count(2)) >= 10


def test_urgent_work_and_a_new_user_pass_a_routers_full_batches_and_background_work_does_not():
    holders = [Member("key", user="ann", priority=1) for _ in range(8)]
    assert is_below_share(Member("key", user="ann"), holders, 4)
    assert is_below_share(Member("key", user="bo", priority=1), holders, 4)
    assert not is_below_share(Member("key", user="ann", priority=1), holders, 4)
    assert not is_below_share(Member("key", user="bo", priority=2), holders, 4)
