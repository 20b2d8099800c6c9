"""Tuning, with a scripted timer and clock. The kernels run only where a test is about them."""

import json
import threading
from dataclasses import replace

import pytest
import torch
import triton

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.kernels import faults, tiles
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.self_check import Disagreement, SelfCheck
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import Entry, Tiles, TileTable
from serve_app.engine.kernels.triton.attention import TritonAttention
from serve_app.engine.kernels.triton.experts import TritonExperts
from serve_app.engine.kernels.triton.linear import ScaledMmProducts
from serve_app.engine.kernels.triton_setup import prepare_triton_cache
from serve_app.engine.loading.loader import load
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import describe_engine
from serve_app.engine.tuning import start, trials
from serve_app.engine.tuning.search import TIME_LIMIT_S, Search
from serve_app.engine.tuning.tuner import tune
from serve_app.errors import StartupError
from serve_app.tools.tracing import Tracer
from tests.support.cards import CARDS
from tests.support.checkpoints import CANVAS
from tests.support.driving import core_of

H100 = CARDS["H100"]
EXPERTS = Entry("fp8_experts", 256)
DENSE = Entry("fp8_dense", 256)
DEFAULT, SECOND, THIRD, *_ = TileTable(H100).candidates(EXPERTS, torch.bfloat16)


@pytest.fixture(scope="module")
def workload(quantized_folders):
    weights = load(Checkpoint(str(quantized_folders("fp8")[0])), EngineOptions()).weights
    return replace(workload_of(weights, CANVAS), dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    for name in ("_expert_work", "_dense_work", "_attention_work"):
        monkeypatch.setattr(trials, name, lambda *arguments: lambda: None)
    for operation in ("attention", "experts", "linear"):
        monkeypatch.setattr(SelfCheck, operation, lambda *arguments: None)


class Replica:
    """`times` has the seconds of some entry's tiles, or an error that compiling them raises. The rest take 1."""

    def __init__(self, workload, folder, times=None, compile_s=0):
        self.table = TileTable(H100)
        self.timed = []
        self.now = 0
        self._times = times or {}
        self._compile_s = compile_s
        self.backends = Backends(
            attention=TritonAttention(H100, self.table),
            experts=TritonExperts(H100, {"fp8"}, True, self.table),
            linear=ScaledMmProducts(H100, {"fp8"}, self.table),
        )
        search = Search(self.table, workload, self._timer, clock=lambda: self.now)
        self.start = lambda: tune(workload, self.backends, self.table, search, folder)

    def _timer(self, work):
        tried = next(iter(self.table.tuned.items()), None)
        self.timed.append(tried)
        self.now += self._compile_s
        if isinstance(seconds := self._times.get(tried, 1), BaseException):
            raise seconds
        return lambda: seconds


def started(*arguments, **options):
    replica = Replica(*arguments, **options)
    replica.report = replica.start()
    return replica


def test_the_fastest_is_kept_and_shown_if_it_wins_by_three_percent(workload, tmp_path):
    attention = Entry("attention", 1)
    slightly = TileTable(H100).candidates(attention, torch.bfloat16)[1]
    replica = started(workload, tmp_path, {(EXPERTS, SECOND): 0.9, (EXPERTS, THIRD): 0.8, (attention, slightly): 0.98})
    assert replica.table.tuned == {EXPERTS: THIRD}
    assert replica.report["source"] == "timed"
    assert replica.report["tiles"][0] == {
        "entry": "fp8_experts/256",
        "chosen": THIRD,
        "default": DEFAULT,
        "timed": True,
    }
    assert len(replica.report["tiles"]) == 3 * len(tiles.SIZES)


def test_a_winner_is_what_the_kernel_then_gets(workload, tmp_path):
    def launches(replica):
        gate_up, down, dense = (
            each.map(lambda tensor: tensor.contiguous().to("meta"))
            for each in (*workload.experts[0], workload.dense[2])
        )
        rows = torch.empty(256, down.shape[1], device="meta").bfloat16()
        ids = torch.empty(256, 2, device="meta").int()
        with Tracer().tracing() as trace:
            replica.backends.experts.apply(rows, ids, ids.float(), gate_up, down)
            replica.backends.linear.multiply(rows, dense)
        return {each.kernel.__name__: each.constants.get("TILE_ROWS") for each in trace.triton_launches}

    first = TileTable(H100).candidates(DENSE, torch.bfloat16)[0]
    plain = launches(started(workload, tmp_path / "a"))
    tuned = launches(started(workload, tmp_path / "b", {(EXPERTS, SECOND): 0.5, (DENSE, first): 0.5}))
    assert plain["grouped_kernel"] == 32
    assert tuned["grouped_kernel"] == 64
    assert "dense_kernel" in tuned.keys() - plain.keys()  # Until then torch's own product is used.


def test_a_candidate_that_fails_its_self_check_or_to_compile_is_passed_over(workload, tmp_path, monkeypatch):
    fourth = TileTable(H100).candidates(EXPERTS, torch.bfloat16)[3]
    replica = Replica(
        workload, tmp_path, {(EXPERTS, SECOND): RuntimeError(), (EXPERTS, THIRD): 0.5, (EXPERTS, fourth): 0.9}
    )

    def check(self, backend):
        assert self._row_counts == [256]
        if replica.table.tuned[EXPERTS] == THIRD:
            raise Disagreement

    monkeypatch.setattr(SelfCheck, "experts", check)
    replica.start()
    assert replica.table.tuned == {EXPERTS: fourth}


def test_it_stops_within_a_minute_having_begun_with_one_canvas(workload, tmp_path):
    replica = started(workload, tmp_path, {(EXPERTS, SECOND): 0.5}, compile_s=7)
    assert TIME_LIMIT_S - 3 * 7 < replica.now <= TIME_LIMIT_S
    assert replica.table.tuned == {EXPERTS: SECOND}
    assert [each["entry"] for each in replica.report["tiles"] if each["timed"]] == ["fp8_experts/256", "attention/256"]
    assert started(workload, tmp_path).timed == []


def test_replicas_that_start_together_or_later_share_one_tuning(workload, tmp_path):
    replicas = [Replica(workload, tmp_path, {(EXPERTS, SECOND): 0.5}) for _ in range(3)]
    threads = [threading.Thread(target=replica.start) for replica in replicas]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    later = started(workload, tmp_path)
    assert [replica.table.tuned for replica in (*replicas, later)] == [{EXPERTS: SECOND}] * 4
    assert sum(bool(replica.timed) for replica in (*replicas, later)) == 1
    assert later.report["source"] == "cache"


def test_another_triton_or_other_shapes_are_tuned_anew(workload, tmp_path, monkeypatch):
    started(workload, tmp_path)
    assert started(replace(workload, dense=workload.dense[:3]), tmp_path).timed
    monkeypatch.setattr(triton, "__version__", "9.9")
    assert started(workload, tmp_path).timed


@pytest.mark.parametrize(
    "damage",
    [b"", b'{"fp8_exp', b"\xff\x00", b"[1]", b'{"other/1": "x"}', json.dumps({str(EXPERTS): "1x1 w1 s1"}).encode()],
)
def test_a_damaged_cache_is_tuned_again(workload, tmp_path, caplog, damage):
    started(workload, tmp_path)
    (path,) = tmp_path.glob("*.json")
    path.write_bytes(damage)
    assert started(workload, tmp_path, {(EXPERTS, SECOND): 0.5}).table.tuned == {EXPERTS: SECOND}
    assert "cannot be read" in caplog.text
    assert started(workload, tmp_path).report["source"] == "cache"


def test_a_candidate_that_brings_the_process_down_is_not_tried_again(workload, tmp_path):
    with pytest.raises(SystemExit):
        started(workload, tmp_path, {(EXPERTS, SECOND): SystemExit()})
    assert started(workload, tmp_path).timed == []


@pytest.fixture
def unwritable(tmp_path):
    """Under a file, since permissions do not stop root."""
    (tmp_path / "file").touch()
    return tmp_path / "file" / "cache"


def test_a_read_only_home_costs_only_the_tuning(workload, unwritable, caplog):
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(unwritable)
        replica = started(workload, prepare_triton_cache())
        assert triton.runtime.cache.get_cache_manager("00").put(b"code", "kernel")
    assert replica.report["source"] == "defaults"
    assert replica.timed == []
    assert "Set TRITON_CACHE_DIR" in caplog.text


def test_a_start_on_a_gpu_tunes_unless_it_is_told_not_to(tiny, tmp_path, monkeypatch):
    def chosen(workload, options, table):
        return Backends(experts=TritonExperts(Target.of([]), {"plain"}, False, table))

    assert describe_engine(core_of(tiny, tune=True))["tuning"] is None
    monkeypatch.setattr(start, "_compiles_for_a_card", lambda workload, options: True)
    monkeypatch.setattr(start, "choose_backends", chosen)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert describe_engine(core_of(tiny, tune=False))["tuning"] is None
    assert not list(tmp_path.rglob("*.json"))
    assert describe_engine(core_of(tiny, tune=True))["tuning"]["source"] == "timed"
    assert len(list(tmp_path.glob("easel-tuning/*.json"))) == 1


def test_each_trial_launches_its_kernel_for_every_layer(workload, monkeypatch):
    monkeypatch.undo()

    def elsewhere(matrix):
        return matrix.map(lambda tensor: tensor.to("meta"))

    on_meta = replace(
        workload,
        embedding=workload.embedding.to("meta"),
        attention=[replace(each, device=torch.device("meta")) for each in workload.attention],
        dense=[elsewhere(each) for each in workload.dense],
        experts=[tuple(map(elsewhere, pair)) for pair in workload.experts],
    )
    replica = Replica(on_meta, None)
    layers = len(workload.experts)
    kernels = {"fp8_experts": ("grouped_kernel", 2 * layers), "fp8_dense": ("dense_kernel", 4 * layers)}
    for trial in trials.trials_of(on_meta, replica.backends):
        label = replica.table.tuned[trial.entry] = replica.table.candidates(trial.entry, torch.bfloat16)[1]
        with Tracer().tracing() as trace:
            trial.prepare()()
        name, least = kernels.get(trial.entry.operation, ("attention_kernel", 2))
        own = [each.constants["num_warps"] for each in trace.triton_launches if each.kernel.__name__ == name]
        assert len(own) >= least
        assert set(own) == {Tiles.parse(label).warps}


@pytest.mark.parametrize("card", CARDS)
def test_every_entry_has_a_default_and_other_candidates(card):
    operations = tiles._table()["sm_89"]
    for entry in (Entry(operation, rows) for operation in operations for rows in tiles.SIZES):
        candidates = TileTable(CARDS[card]).candidates(entry, torch.bfloat16)
        assert len(candidates) > 1
        assert len(set(map(Tiles.parse, candidates))) == len(candidates)


def test_a_timer_that_does_not_work_is_not_taken_for_a_result(workload, tmp_path, caplog):
    replica = started(workload, tmp_path, {None: RuntimeError("no graph")})
    assert replica.report["source"] == "defaults"
    assert not any(each["timed"] for each in replica.report["tiles"])
    assert "cannot be timed (RuntimeError: no graph)" in caplog.text
    assert started(workload, tmp_path).report["source"] == "timed"


def test_a_candidate_that_faults_stops_start_up_and_the_next_one_does_not_try_it(workload, tmp_path, monkeypatch):
    def wait_for(device):
        raise RuntimeError("CUDA error: misaligned address")

    monkeypatch.setattr(faults, "wait_for", wait_for)
    with pytest.raises(StartupError, match=f"^fp8_experts/256 with the tiles {SECOND} faulted.*Start again"):
        started(workload, tmp_path, {(EXPERTS, SECOND): RuntimeError()})
    assert started(workload, tmp_path).timed == []
