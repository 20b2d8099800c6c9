"""The queue in front of the replicas, over one mock replica with a batch of four."""

import asyncio
from types import SimpleNamespace

import pytest

from deployments.queueing import QueueFull, ReplicaQueue, Ticket
from deployments.router import AffinityRouter
from serve_app.jobs import Job

BATCH = 4


class Line:
    def __init__(self, max_waiting=100):
        self.queue = ReplicaQueue(max_waiting, lambda: BATCH)
        self.tasks = []
        self.served = []
        self.others = 0

    async def find_room(self, below_share, attempts):
        return "replica" if len(self.queue.sent) + self.others < BATCH * (4 if below_share else 2) else None

    async def join(self, owner, *groups, **standing):
        async def wait(ticket):
            await self.queue.wait(ticket, self.find_room)
            self.served.append(ticket.request_id)

        self.tasks += [asyncio.create_task(wait(Ticket(owner, group, **standing))) for group in groups]
        for task in self.tasks:  # A refusal that nobody reads would be logged, in the middle of a later test.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await self.settle()

    async def finish(self, count):
        for _ in range(count):
            self.queue.finished(self.queue.sent[0])
            await self.settle()

    async def settle(self):
        for _ in range(50):
            await asyncio.sleep(0)


async def test_a_request_passes_the_choices_of_another_though_the_replica_has_two_batches():
    line = Line()
    await line.join("", *"n" * 16)
    assert len(line.served) == 2 * BATCH
    await line.join("", "small")
    assert line.served[-1] == "small"


async def test_a_key_gets_its_share_at_once_and_then_every_free_place_until_it_is_level():
    line = Line()
    await line.join("a", *(f"a{n}" for n in range(20)))
    await line.join("b", *(f"b{n}" for n in range(20)))
    assert line.served[8:] == ["b0", "b1"]
    await line.finish(6)
    assert line.served[10:] == ["b2", "b3", "a8", "a9"]


async def test_equal_requests_keep_their_order_and_one_that_leaves_holds_up_nobody():
    line = Line()
    await line.join("", *range(12))
    line.tasks[8].cancel()
    await line.finish(3)
    assert line.served == [*range(8), 9, 10, 11]
    assert not line.queue.waiting


async def test_room_that_another_ingress_leaves_is_found():
    line = Line()
    line.others = 4 * BATCH
    await line.join("", "x")
    assert not line.served
    line.others = 0
    await asyncio.wait_for(line.tasks[0], 60)


@pytest.mark.parametrize("newcomer", [{"user": "bo", "priority": 1}, {"user": "ann"}], ids=["user", "urgent"])
async def test_a_queue_that_one_users_background_work_has_filled_takes_the_keys_other_work_first(newcomer):
    line = Line(max_waiting=4)
    await line.join("key", *range(2 * BATCH + 5), user="ann", priority=1)
    assert isinstance(line.tasks[-1].exception(), QueueFull)
    await line.join("key", "new", **newcomer)
    assert line.served[-1] == "new"


async def test_a_full_queue_refuses_the_key_that_filled_it_and_not_the_others():
    line = Line(max_waiting=4)
    line.others = 4 * BATCH
    await line.join("a", *range(5))
    await line.join("b", *range(5, 8))
    assert [task.done() for task in line.tasks] == [False] * 4 + [True, False, False, True]
    for refused in (line.tasks[4], line.tasks[7]):
        with pytest.raises(QueueFull):
            await refused


@pytest.mark.parametrize(("is_admitted", "is_retry"), [(True, False), (False, True)])
async def test_a_reply_that_lost_its_replica_goes_to_the_front_of_even_a_full_queue(is_admitted, is_retry):
    line = Line(max_waiting=3)
    line.others = 4 * BATCH
    await line.join("", *range(3))
    router = SimpleNamespace(_queue_for=lambda fingerprint: line.queue, _tickets={})
    router._find_room = lambda call, *arguments: line.find_room(*arguments)
    job = Job([], 1, request_id="resumed", is_admitted=is_admitted)
    call = SimpleNamespace(args=[job], metadata=SimpleNamespace(internal_request_id="call"))
    resumed = asyncio.create_task(AffinityRouter.wait_for_replica(router, call, is_retry))
    await line.settle()
    line.others = 0
    await asyncio.wait_for(asyncio.gather(resumed, *line.tasks), 60)
    assert [ticket.request_id for ticket in line.queue.sent] == ["resumed", 0, 1, 2]


async def test_background_work_that_is_overdue_does_not_hold_up_its_keys_urgent_work():
    line = Line()
    await line.join("key", *range(20), priority=1)
    for count in range(12):
        await line.join("key", f"urgent {count}")
        assert line.served[-1] == f"urgent {count}" or line.served[-2] == f"urgent {count}"
        line.queue.finished(next(each for each in line.queue.sent if not each.priority))
        await line.settle()


@pytest.mark.parametrize(("field", "most"), [("user", 8), ("priority", 12)])
async def test_new_users_and_priorities_do_not_make_the_queue_endless(field, most):
    line = Line(max_waiting=4)
    line.others = 4 * BATCH
    for count in range(40):
        await line.join("key", count, **{field: {"user": str(count), "priority": -count}[field]})
    assert len(line.queue.waiting) == most


async def test_background_work_of_many_users_leaves_room_for_urgent_work():
    line = Line(max_waiting=4)
    line.others = 4 * BATCH
    for count in range(20):
        await line.join("key", count, user=str(count), priority=1)
    assert not line.queue.is_full_for(Ticket("key", "urgent", user="new"))
