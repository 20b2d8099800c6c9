import asyncio
import threading

import pytest

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.decoding.grammar import Grammars
from serve_app.engine.engine import Engine
from serve_app.engine.options import EngineOptions
from serve_app.errors import ReplicaLost, StartupError
from serve_app.jobs import Accepted, Block, CanvasDraft, Constraint
from serve_app.utils.mailbox import Mailbox
from tests.support.driving import core_of, job_of, run_alone


@pytest.fixture
def engine(tiny):
    engine = Engine(lambda: core_of(tiny), stall_timeout_s=0.2)
    yield engine
    engine.close()


async def drain(updates):
    return [update async for update in updates]


async def test_a_job_is_accepted_and_then_streams_its_blocks(engine, tiny):
    accepted, *blocks = await drain(engine.generate(job_of(5)))
    assert accepted == Accepted()
    assert [token for block in blocks for token in block.tokens] == run_alone(core_of(tiny), job_of(5)).tokens


async def test_a_reader_that_leaves_frees_its_place(engine):
    updates = engine.generate(job_of(5, max_tokens=10**5))
    await anext(updates), await anext(updates)
    await updates.aclose()
    await drain(engine.generate(job_of(5)))
    assert engine.core.load.waiting == 0
    assert all(len(request.tokens) <= 25 for request in engine.core.scheduler.running)
    assert len(engine.core.scheduler.running) <= 1


async def test_a_dead_thread_fails_the_health_check_and_hands_its_jobs_on(engine, monkeypatch):
    engine.check_health()
    monkeypatch.setattr(engine.core, "step", lambda: 1 / 0)
    for _ in range(2):  # the job in flight, and one that comes later
        with pytest.raises(ReplicaLost):
            await drain(engine.generate(job_of(5)))
    with pytest.raises(ReplicaLost, match="stopped"):
        engine.check_health()


async def test_a_stuck_thread_fails_the_health_check_and_hands_its_jobs_on(engine, monkeypatch):
    entered = threading.Event()
    release = threading.Event()
    monkeypatch.setattr(engine.core, "step", lambda: entered.set() or release.wait())
    reading = asyncio.create_task(drain(engine.generate(job_of(5))))
    await asyncio.to_thread(entered.wait)
    await asyncio.sleep(0.3)
    with pytest.raises(ReplicaLost, match="stuck"):
        engine.check_health()
    with pytest.raises(ReplicaLost):
        await reading
    release.set()


async def test_a_server_builds_the_grammars_tokenizer_before_any_request(tiny, monkeypatch):
    engine = Engine(lambda: core_of(tiny, stops=True), stall_timeout_s=60)
    engine.prepare_grammars_and_images()
    monkeypatch.setattr(Grammars, "__init__", None)
    *_, block = await drain(engine.generate(job_of(5, max_tokens=2, constraint=Constraint('start: "abc"'))))
    engine.close()
    assert block.repairs


def test_a_failed_start_is_raised_to_the_caller(tiny_folder):
    with pytest.raises(StartupError, match="no memory is left"):
        Engine.of(Checkpoint(str(tiny_folder)), EngineOptions(kv_cache_gb=1e-9), 1, lambda load: None)


async def test_a_slow_reader_loses_old_drafts_and_no_block():
    mailbox = Mailbox()
    block = Block([1], 1, True, 0)
    for step in range(100):
        mailbox.put(block if step in (10, 99) else CanvasDraft(step, [], [], []))
    received = [await mailbox.get() for _ in range(6)]
    assert [getattr(update, "step", update) for update in received] == [block, 95, 96, 97, 98, block]
