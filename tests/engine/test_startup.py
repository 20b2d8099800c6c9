"""Warm-up, graphs and their self-check, with torch's backends standing in for Triton's."""

import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.footprint import GIB
from serve_app.engine import engine
from serve_app.engine.engine import Engine
from serve_app.engine.graphs import graph_sizes
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.loading import assembly, placement
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import build_core, describe_engine, record_graphs, warm_up
from serve_app.errors import StartupError
from serve_app.jobs import Constraint
from tests.support.driving import assert_same_replies, core_of, job_of, run_together


def recorded(model, record, kernels="auto", **options):
    backends = Backends()
    for backend in vars(backends).values():
        backend.capturable = True
    core = core_of(model, backends, **options)
    with torch.inference_mode():
        record_graphs(core.runner, record, kernels)
    return core


def test_a_warm_up_that_fails_stops_start_up(tiny):
    broken = replace(tiny, weights=replace(tiny.weights, final_norm=tiny.weights.final_norm * torch.inf))
    with pytest.raises(StartupError, match=r"the warm-up failed\. The model's logits were NaN"):
        warm_up(core_of(broken), EngineOptions())


def test_a_cache_too_small_for_a_request_stops_start_up(tiny):
    with pytest.raises(StartupError, match="no memory is left"):
        warm_up(core_of(tiny, kv_cache_gb=1e-6), EngineOptions())


def test_a_cache_larger_than_the_free_memory_is_cut_with_a_warning(tiny, monkeypatch, caplog):
    monkeypatch.setattr(placement, "_spare_bytes", lambda device, reserved: 2**22)
    sizes = [build_core(tiny, EngineOptions(kv_cache_gb=gb)).load.budget_bytes for gb in (None, 2**-9, 80)]
    assert sizes == [2**20, 2**21, 2**22]
    assert caplog.text.count("kv_cache_gb is") == 1


def test_every_mix_of_canvases_and_blocks_has_a_graph():
    assert len(graph_sizes(256, 8)) == 48
    for batch in (1, 3, 8):
        sizes = graph_sizes(256, batch)
        assert sizes[-1] == (256 * batch, 256 * batch, 2 * batch)
        assert {256 * count for count in range(batch + 1)} == {size.canvas for size in sizes}


@pytest.mark.parametrize("batch", [9, 64, 128, 500])
def test_a_larger_batch_has_no_more_graphs_and_no_larger_ones(batch):
    assert [size[:2] for size in graph_sizes(256, batch)] == [size[:2] for size in graph_sizes(256, 8)]


def test_padding_changes_no_reply_and_only_a_pass_that_no_graph_can_hold_goes_without(tiny, monkeypatch):
    narrow = job_of(6, seed=1, top_logprobs=0, first_canvas_length=3)
    left_to_right = job_of(3, seed=2, steps=1, constraint=Constraint("start: /[a-f]{30}/"))
    core = recorded(tiny, lambda step: step, stops=True, max_batch_size=3)
    launched = []
    forward = core.runner._forward
    monkeypatch.setattr(core.runner, "_forward", lambda *inputs: launched.append(inputs) or forward(*inputs))
    for length, without_a_graph in ((15, 0), (16, 1)):  # The largest graph has 24 causal rows.
        jobs = [job_of(length, top_logprobs=0), narrow, left_to_right]
        runs = run_together(core, jobs)
        assert_same_replies(runs, run_together(core_of(tiny, stops=True), jobs))
        assert runs[2].blocks[0].repairs >= 3
        assert len(launched) == without_a_graph


def test_graphs_that_replay_stale_results_are_dropped_or_stop_start_up(tiny, caplog):
    def stale(step):
        output = step()
        return lambda: output

    assert describe_engine(recorded(tiny, stale, max_batch_size=1))["backends"]["graphs"] == 0
    assert "CUDA graphs failed their self-check (Disagreement" in caplog.text
    with pytest.raises(StartupError, match="cuda_graphs: false"):
        recorded(tiny, stale, "triton", max_batch_size=1)


def test_backends_that_wait_for_the_device_are_never_recorded(tiny, caplog):
    runner = core_of(tiny).runner
    record_graphs(runner, None, "torch")
    assert runner.graphs is None
    assert "which need Triton for attention and experts and sampler" in caplog.text


def started(folder, limit_s):
    return Engine.of(Checkpoint(str(folder)), EngineOptions(startup_timeout_s=limit_s), 300, lambda load: None)


def test_a_stage_that_hangs_is_named_and_its_thread_ends_with_it(tiny_folder, monkeypatch):
    release = threading.Event()
    threads = []
    fuse = assembly.expert_matrix

    def hanging(source, *rest):
        if ".layers.1." in source.prefix:
            threads.append(threading.current_thread())
            release.wait()
        return fuse(source, *rest)

    monkeypatch.setattr(assembly, "expert_matrix", hanging)
    with pytest.raises(StartupError, match=r"^loading layer 1 did not end within 2 s.*startup_timeout_s"):
        started(tiny_folder, 2)
    release.set()
    threads[0].join()


def test_a_download_has_no_time_limit(tiny_folder, monkeypatch):
    locate = Checkpoint.tensor_files
    monkeypatch.setattr(Checkpoint, "tensor_files", lambda checkpoint: time.sleep(3.5) or locate(checkpoint))
    started(tiny_folder, 3).close()


def test_an_error_of_the_gpus_names_its_stage(tiny_folder, monkeypatch):
    def failing(core):
        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")

    monkeypatch.setattr(engine, "measure_costs", failing)
    with pytest.raises(StartupError, match=r"failed during timing the first passes \(.*ECC"):
        started(tiny_folder, 60)


@pytest.mark.parametrize(("is_integrated", "gib"), [(False, 0.95 * (3 - 2)), (True, 0.95 * (62 - 24 - 2))])
def test_a_card_that_shares_the_hosts_memory_leaves_it_a_fifth(monkeypatch, is_integrated, gib):
    """A DGX Spark with its weights loaded, and their files in the page cache."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=120 * GIB, available=62 * GIB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: (3 * GIB, 120 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda card: SimpleNamespace(is_integrated=is_integrated))
    pages = placement.cache_pages(PageLayout({}, {torch.device("cuda", 0): 2**20}), None, 2 * GIB)
    assert pages / 1024 == pytest.approx(gib, abs=0.01)
