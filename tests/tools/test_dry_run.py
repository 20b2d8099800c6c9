"""The budget of a full-size FP8 step on an H100, counted while the real engine runs on tensors without storage."""

import json

import pytest
import torch

from serve_app.engine.kernels.norms_triton import TritonNorms
from serve_app.engine.options import EngineOptions
from serve_app.tools import bench
from serve_app.tools.contestants import Easel, random_job
from serve_app.tools.dry_run import DryRun
from serve_app.tools.shapes import weights_without_storage
from serve_app.tools.tracing import Tracer

pytest.importorskip("triton")
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


def test_a_step_keeps_its_budget(tmp_path):
    assert bench.main(["--dry-run", f"--json={tmp_path / 'out.json'}"]) == 0
    backends, *steps, prefill = json.loads((tmp_path / "out.json").read_text())
    assert backends["experts"] == "triton (FP8 tensor cores)"
    assert [(row["pass"], row["batch"]) for row in steps] == [
        (kind, n) for n in (1, 8) for kind in ("denoise", "commit")
    ]
    for row in steps:
        assert 30 * 12 < row["triton_launches"] < row["launches"] <= 750
        assert (row["graph_replays"], row["host_syncs"]) == (1, 1)
        assert row["ops_outside_graph"] <= 25
        assert row["graphs_recorded"] <= 48
    assert (prefill["graph_replays"], prefill["host_syncs"], prefill["launches"] <= 750) == (0, 1, True)


def two_layer_step(context=1000, **options):
    run = DryRun(weights_without_storage("full", True, **TWO_LAYERS), EngineOptions(max_batch_size=1, **options))
    Easel(run.core).add_cached(random_job(context, steps=3))
    run.step()
    return run.step()


def test_the_same_kernels_run_at_any_context_and_without_graphs():
    traces = two_layer_step(), two_layer_step(context=200_000), two_layer_step(cuda_graphs=False)
    assert [trace.graph_replays for trace in traces] == [1, 1, 0]
    assert len({tuple(launch.kernel.__name__ for launch in trace.triton_launches) for trace in traces}) == 1
    assert len(traces[0].ops) == len(traces[1].ops) < 25 < len(traces[2].ops)


def test_the_count_follows_the_code(monkeypatch):
    before, right = two_layer_step(), TritonNorms.gated_gelu
    monkeypatch.setattr(TritonNorms, "gated_gelu", lambda self, rows: right(self, rows + 0))
    assert two_layer_step().launches == before.launches + 3  # two layers, and the conditioning
    monkeypatch.setattr(TritonNorms, "gated_gelu", lambda self, rows: right(self, rows + rows.sum().item()))
    waiting = two_layer_step()
    assert (waiting.graph_replays, waiting.host_syncs) == (0, 4)


@torch.inference_mode()
def test_what_counts_as_a_launch_and_as_a_sync():
    rows = torch.empty(4, 4, device="meta")
    with Tracer().tracing() as trace:
        torch.nn.functional.linear(rows[:2].view(2, 4), torch.empty_like(rows))
        rows.copy_(torch.ones(4, 4), non_blocking=True)
    assert (trace.launches, trace.host_syncs) == (2, 0)
    with Tracer().tracing() as trace:
        rows.cpu(), torch.ones(4).to("meta"), bool(rows[0, 0]), rows.copy_(torch.ones(4, 4))
    assert trace.host_syncs == 4
