"""A rank that dies, hangs or disagrees takes the whole engine with it, and leaves no process behind."""

import asyncio
import subprocess
import sys
import threading
import time
import weakref
from dataclasses import replace

import psutil
import pytest
import torch

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.engine import Engine
from serve_app.engine.graphs import Graphs
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.loading.loader import load
from serve_app.engine.options import EngineOptions
from serve_app.engine.parallel.leader import Leader
from serve_app.engine.startup import build_core, record_graphs
from serve_app.errors import ReplicaLost, StartupError
from serve_app.jobs import Block
from tests.support.driving import job_of
from tests.support.ranks import connected, followers_under, rerunning

OPTIONS = EngineOptions(tensor_parallel_size=2, kv_cache_gb=0.01)
ENDLESS = job_of(9, 4000, ignore_eos=True)


@pytest.fixture
def start(tiny_folder):
    """It gives an engine and its follower's process."""
    engines = []

    def started(stall_timeout_s):
        before = followers_under()
        engines.append(Engine.of(Checkpoint(str(tiny_folder)), OPTIONS, stall_timeout_s, lambda load: None))
        (follower,) = (each for each in followers_under() if each not in before)
        return engines[-1], follower

    yield started
    for engine in engines:
        engine.close()


async def after_the_first_block(engine, act):
    async for update in engine.generate(ENDLESS):
        if isinstance(update, Block) and update.prefill:
            act()


def test_the_ranks_use_loopback_only_and_a_death_loses_the_replica(start):
    engine, follower = start(300)
    assert {each.laddr.ip for each in follower.net_connections()} == {"127.0.0.1"}
    with pytest.raises(ReplicaLost, match="Rank 1 of 2 has died"):
        asyncio.run(after_the_first_block(engine, follower.kill))
    with pytest.raises(ReplicaLost):
        engine.check_health()


def test_a_hang_in_a_step_loses_the_replica_and_ends_the_process(start):
    engine, follower = start(3)
    with pytest.raises(ReplicaLost, match="Rank 1 of 2 has not answered within 3 s"):
        asyncio.run(after_the_first_block(engine, follower.suspend))
    engine.close()
    assert not follower.is_running()


def test_a_hang_is_found_without_a_request(start):
    engine, follower = start(2)
    time.sleep(2.5)
    assert engine.stopped is None
    follower.suspend()
    psutil.wait_procs([follower], timeout=60)
    assert "has not answered" in engine.stopped


def test_a_follower_ends_when_its_leader_is_killed():
    code = "from tests.support.ranks import connected\nwith connected(2):\n    print(flush=True)\n    input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as leader:
        leader.stdout.readline()
        (follower,) = followers_under(leader.pid)
        leader.kill()
    _, alive = psutil.wait_procs([follower], timeout=20)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_closing_frees_the_graphs_before_it_waits_for_the_collectives_that_they_hold(start, monkeypatch):
    engine, _ = start(300)
    has_left = threading.Event()
    is_freed = threading.Event()
    engine.core.runner.graphs = graphs = Graphs.__new__(Graphs)
    weakref.finalize(graphs, is_freed.set)
    del graphs
    monkeypatch.setattr(Leader, "leave", lambda leader: is_freed.wait(60) and has_left.set())  # as NCCL does
    engine.close()
    assert has_left.is_set()


def test_graphs_that_cannot_be_recorded_stop_start_up_and_name_the_way_out(tiny_folder):
    def refusing(step):
        raise RuntimeError("not while capturing")

    with connected(2) as ranks, torch.inference_mode():
        core = build_core(load(Checkpoint(str(tiny_folder)), OPTIONS, ranks), OPTIONS)
        ranks.ask("__setattr__", "recorder", rerunning)
        for backend in vars(core.runner.backends).values():
            backend.capturable = True
        with pytest.raises(StartupError, match=r"not while capturing.*cuda_graphs: false"):
            record_graphs(core.runner, refusing, "auto")


def test_a_rank_that_would_run_other_kernels_stops_start_up(tiny_folder):
    with connected(2) as ranks:
        load(Checkpoint(str(tiny_folder)), replace(OPTIONS, dtype="float32"), ranks)
        cause = r"rank 1 of 2 could not start: it would use torch \(batched products\) for experts"
        with pytest.raises(StartupError, match=cause):
            ranks.ask("take_kernels", TileTable(Target.of([torch.device("cpu")])), Backends().names)
        assert not any(map(psutil.pid_exists, ranks.process_ids))
