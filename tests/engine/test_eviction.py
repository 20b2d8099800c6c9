"""Which prefixes an agent's loop pushes out, with the published model's pages and no model."""

import random

import pytest

from serve_app.engine.scheduling.kv_manager import KVManager
from serve_app.engine.scheduling.limits import SchedulerLimits
from serve_app.engine.scheduling.page_table import CacheGroup
from serve_app.engine.scheduling.request import Request
from serve_app.engine.scheduling.scheduler import Scheduler
from serve_app.jobs import Job

GROUPS = [CacheGroup(16, window=1024), CacheGroup(256)]
PAGES_IN_3_GIB = 983
SYSTEM = 2000


class Agent:
    """Its branch points are those of a rendered prompt: the ends of the system turn and of the last two turns."""

    def __init__(self, scheduler, seed, length=22_000):
        self.scheduler = scheduler
        self.random = random.Random(seed)
        self.turns = [[1] * SYSTEM, self.text(length - SYSTEM)]

    def text(self, length):
        return self.random.choices(range(1000), k=length)

    def send(self, is_raw=False):
        """Returns how many of its tokens were cached."""
        tokens = []
        ends = []
        for turn in self.turns:
            tokens += turn
            ends.append(len(tokens))
        branch_points = ends[-1:] if is_raw else [ends[0], *ends[-2:]]
        request = Request(Job([*tokens, 2, 3], 1, branch_points=tuple(branch_points)))
        request.lookahead = 256
        self.scheduler.add(request)
        encoded = 0
        while request.unencoded:
            output = self.scheduler.schedule()
            self.scheduler.advance(output)
            encoded += output.requests[0].encode
        self.scheduler.remove(request)
        return len(request.tokens) - encoded

    @property
    def length(self):
        return sum(map(len, self.turns))

    def call_a_tool(self):
        if len(self.turns) % 2 == 0:
            self.turns.append([])
        self.turns[-1] += self.text(1100)
        return self.send()

    def speak_again(self, drops_thoughts):
        if drops_thoughts:
            self.turns[-1] = self.text(1100)
        self.turns.append(self.text(1100))
        return self.send()


@pytest.fixture
def scheduler():
    return Scheduler(SchedulerLimits(8, 2048, 256), KVManager(GROUPS, PAGES_IN_3_GIB, PAGES_IN_3_GIB))


@pytest.fixture
def idle(scheduler):
    agent = Agent(scheduler, seed=0)
    agent.send()
    return agent


@pytest.fixture
def busy(scheduler, idle):
    agent = Agent(scheduler, seed=1)
    agent.send()
    return agent


def test_each_tool_step_goes_on_from_the_one_before(busy):
    for _ in range(30):
        length = busy.length
        assert busy.call_a_tool() == length


def test_a_tool_loop_leaves_another_conversation_cached(idle, busy):
    for _ in range(30):
        busy.call_a_tool()
    assert idle.send() == 22_000


def test_a_tool_loop_keeps_its_last_user_turn(busy):
    for _ in range(30):
        busy.call_a_tool()
    assert busy.speak_again(drops_thoughts=True) == 22_000


@pytest.mark.parametrize("drops_thoughts", [False, True])
def test_many_user_turns_leave_another_conversation_cached(idle, busy, drops_thoughts):
    for _ in range(16):
        busy.call_a_tool()
        busy.speak_again(drops_thoughts)
    assert idle.send() == 22_000


def test_a_turn_that_several_conversations_share_is_not_superseded(scheduler, busy):
    twin = Agent(scheduler, seed=1)
    late = Agent(scheduler, seed=1)
    twin.random.seed(2)
    twin.call_a_tool()
    for _ in range(16):
        busy.call_a_tool()
        busy.speak_again(drops_thoughts=True)
    assert twin.send() == twin.length
    assert late.send() == 22_000


def test_a_superseded_step_stays_while_there_is_room(busy):
    busy.call_a_tool()
    earlier = [list(turn) for turn in busy.turns]
    busy.call_a_tool()
    busy.turns = earlier
    assert busy.send() == busy.length


@pytest.mark.parametrize("is_raw", [False, True])
def test_a_document_that_is_asked_about_again_and_again_outlasts_other_traffic(scheduler, is_raw):
    def fork():
        agent = Agent(scheduler, seed=0)
        agent.turns += [others.text(300), others.text(50)]
        return agent.send(is_raw)

    others = Agent(scheduler, seed=9)
    Agent(scheduler, seed=0).send(is_raw)
    assert [fork(), fork()] == [22_000] * 2
    for seed in range(10, 40):
        Agent(scheduler, seed, length=3000).send()
        assert fork() == 22_000
