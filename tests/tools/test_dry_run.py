"""A full-size replica's launches and memory, counted while the real engine runs on tensors without storage."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.footprint import GIB, PUBLISHED
from serve_app.checkpoints.formats import QUANTIZATIONS
from serve_app.checkpoints.memory_budget import CACHE_SHARE, CUDA_BYTES, WORKING_BYTES, context_bytes
from serve_app.engine.kernels.triton.norms import TritonNorms
from serve_app.engine.loading.adapters import Adapters
from serve_app.engine.loading.assembly import Recipe
from serve_app.engine.loading.loader import empty_model, shapes_of
from serve_app.engine.options import EngineOptions
from serve_app.tools import bench, shapes
from serve_app.tools.contestants import Easel, random_job
from serve_app.tools.dry_run import H100, DryRun
from serve_app.tools.memory import MemoryCount
from serve_app.tools.shapes import config_of, model_without_storage
from serve_app.tools.tracing import Tracer
from tests.support import adapters, nvidia

pytest.importorskip("triton")
LAUNCHES = 550
LAUNCHES_WITH_ADAPTERS = 680
L4_BYTES = nvidia.L4.cuda_mib * nvidia.MIB  # the least that any "24 GB" card has
PUBLISHED_BYTES = {"fp8": 27.2e9, "nvfp4": 18.8e9, "int4": 17.2e9}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["fp8", "nvfp4", "int4"])
def counted(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("dry-run") / "out.json"
    assert bench.main(["--dry-run", f"--layout={request.param}", f"--json={path}"]) == 0
    return request.param, json.loads(path.read_text())


def test_a_step_keeps_its_budget(counted):
    layout, (backends, *steps, one_token, eight_tokens, prefill, _) = counted
    assert backends["experts"].lower().startswith(f"triton ({layout}")
    assert [(row["pass"], row["batch"]) for row in steps] == [
        (kind, n) for n in (1, 8) for kind in ("denoise", "commit")
    ]
    assert [row["pass"] for row in (one_token, eight_tokens, prefill)] == ["causal", "causal", "prefill"]
    for row in (*steps, one_token, eight_tokens, prefill):
        assert 30 * 9 < row["triton_launches"] < row["launches"]
        assert row["launches"] <= LAUNCHES
        assert row["graph_replays"] == 1
        assert row["host_syncs"] == 1
        assert row["launches_outside_graph"] <= 8
        assert row["graphs_recorded"] <= 48
    for row in (one_token, eight_tokens):
        assert row["launches_outside_graph"] == 3  # in, out and a copy


def test_4_bits_fit_a_24_gb_card_and_start_up_allows_for_all_that_is_counted(counted):
    layout, (*_, gib) = counted
    weights = gib["text_weights"] + gib["vision_tower"]
    assert weights * GIB == pytest.approx(PUBLISHED_BYTES[layout], rel=0.01)
    assert weights <= gib["loader_peak"] < weights + 0.25
    assert 0.5 < gib["graphs"] + gib["largest_pass"] < WORKING_BYTES / GIB - 1  # The rest is for fragmentation.
    assert (gib["total"] * GIB + CUDA_BYTES < L4_BYTES) == (layout != "fp8")
    reserved = weights + gib["between_weights"]
    assert (
        reserved
        < replace(PUBLISHED, expert_format=layout, stored_bytes=PUBLISHED_BYTES[layout]).reserved_bytes(None, "auto")
        / GIB
    )
    cache_left = (L4_BYTES - CUDA_BYTES - WORKING_BYTES) / GIB - reserved
    assert (CACHE_SHARE * cache_left > gib["cache"]) == (layout != "fp8")


@pytest.mark.parametrize(("quantization", "dense"), [*((each, None) for each in QUANTIZATIONS), ("nvfp4", "fp8")])
def test_the_estimate_made_before_a_download_is_what_loading_takes(quantization, dense):
    loading = Tracer()
    with loading.tracing():
        model = model_without_storage("full", "bf16", quantization, dense)
    assert model.vision
    assert loading.memory.live == pytest.approx(PUBLISHED.with_dense(dense).weight_bytes(quantization), rel=0.003)
    reserved = PUBLISHED.with_dense(dense).reserved_bytes(quantization, "auto")
    assert loading.memory.live < loading.memory.allocator.reserved
    assert loading.memory.allocator.reserved < reserved
    assert loading.memory.peak < loading.memory.live + GIB / 2


def test_adapters_cost_four_launches_a_layer_in_the_same_one_graph(tmp_path):
    config = config_of("full", **TWO_LAYERS)
    folder = adapters.write(tmp_path, adapters.factors(config=config))
    loaded = Adapters([Adapter.of(name, str(folder)) for name in "ab"], shapes_of(empty_model(config, torch.bfloat16)))
    plain = two_layer_step()
    adapted = two_layer_step(adapters=loaded)
    assert adapted.launches == plain.launches + 2 * 4
    assert adapted.graph_replays == 1
    assert adapted.host_syncs == 1
    assert len(adapted.ops) == len(plain.ops)
    assert "lora_kernel" not in {launch.kernel.__name__ for launch in plain.triton_launches}


def test_a_full_size_step_in_fp8_keeps_its_budget_with_adapters(tmp_path):
    config = config_of("full")
    folder = adapters.write(tmp_path, adapters.factors(config=config))
    loaded = Adapters([Adapter.of("a", str(folder))], shapes_of(empty_model(config, torch.bfloat16)))
    step = second_step("fp8", {}, adapters=loaded, cuda_graphs=False)
    names = Counter(launch.kernel.__name__ for launch in step.triton_launches)
    assert names["lora_kernel"] == 30 * 4
    assert "aten.amax.default" not in step.torch_launches  # No rows are rounded apart.
    assert step.launches <= LAUNCHES_WITH_ADAPTERS


def two_layer_step(**options):
    return second_step("nvfp4", TWO_LAYERS, **options)


def second_step(layout, changes, context=1000, adapters=None, sampling=(), **options):
    with patch.object(shapes, "Recipe", partial(Recipe, adapters=adapters or Adapters())):
        model = model_without_storage("full", layout, **changes)
    run = DryRun(model, EngineOptions(max_batch_size=1, **options))
    Easel(run.core).add_cached(random_job(context, steps=3).with_sampling(**dict(sampling)))
    run.step()
    return run.step()


def test_the_same_kernels_run_at_any_context_and_without_graphs():
    def kernels(trace):
        return [launch.kernel.__name__ for launch in trace.triton_launches]

    short = two_layer_step()
    long = two_layer_step(context=200_000)
    without_graphs = two_layer_step(cuda_graphs=False)
    assert short.graph_replays == 1
    assert long.graph_replays == 1
    assert without_graphs.graph_replays == 0
    assert kernels(long) == kernels(short)
    assert kernels(without_graphs) == kernels(short)
    assert len(long.ops) == len(short.ops)
    assert len(short.ops) < 30
    assert len(without_graphs.ops) > 30


def test_the_count_follows_the_code(monkeypatch):
    before = two_layer_step()
    right = TritonNorms.gated_gelu
    monkeypatch.setattr(TritonNorms, "gated_gelu", lambda self, rows, format: right(self, rows + 0))
    assert two_layer_step().launches == before.launches + 3  # two layers, and the conditioning
    monkeypatch.setattr(TritonNorms, "gated_gelu", lambda self, rows, format: right(self, rows + rows.sum().item()))
    waiting = two_layer_step()
    assert waiting.graph_replays == 0
    assert waiting.host_syncs == 4


@torch.inference_mode()
def test_what_counts_as_a_launch_and_as_a_sync():
    rows = torch.empty(4, 4, device="meta")
    with Tracer().tracing() as trace:
        torch.nn.functional.linear(rows[:2].view(2, 4), torch.empty_like(rows))
        rows.copy_(torch.ones(4, 4), non_blocking=True)
    assert trace.launches == 2
    assert trace.host_syncs == 0
    with Tracer().tracing() as trace:
        rows.cpu()
        torch.ones(4).to("meta")
        bool(rows[0, 0])
        rows.copy_(torch.ones(4, 4))
    assert trace.host_syncs == 4


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    path = tmp_path_factory.mktemp("dry-run") / "out.json"
    assert bench.main(["--dry-run", "--layout=nvfp4", "--tensor-parallel-size=2", f"--json={path}"]) == 0
    return json.loads(path.read_text())


def test_each_rank_replays_one_graph_with_two_reductions_a_layer(two_ranks):
    passes = [row for row in two_ranks if row["scenario"] == "dry run"]
    assert {row["rank"] for row in passes} == {0, 1}
    assert {(row["graph_replays"], row["host_syncs"]) for row in passes} == {(1, 1)}
    for row in (row for row in passes if (row["pass"], row["batch"]) == ("denoise", 1)):
        assert row["reductions"] == 2 * 30 + 3  # and the embedding's, the summary's and the conditioning's
        assert row["bytes_reduced"] == pytest.approx((3 * 30 + 2) * 256 * 2816 * 2, rel=0.001)


def test_start_up_allows_each_rank_all_that_is_counted(two_ranks):
    leader, follower = (row for row in two_ranks if row["scenario"] == "gib")
    footprint = replace(PUBLISHED, expert_format="nvfp4", stored_bytes=PUBLISHED_BYTES["nvfp4"], ranks=2)
    assert follower["vision_tower"] < 0.01
    for gib in (leader, follower):
        reserved = gib["text_weights"] + gib["vision_tower"] + gib["between_weights"]
        assert reserved < footprint.reserved_bytes(None, "auto") / GIB / 2
        assert gib["graphs"] + gib["largest_pass"] < WORKING_BYTES / GIB - 1
        assert gib["cache"] == pytest.approx(footprint.cache_of_all_ranks.bytes_for(32_000, 2) / GIB / 2, rel=0.05)
        assert gib["total"] * GIB + context_bytes(2) < nvidia.RTX_4080.cuda_mib * nvidia.MIB


def test_a_batch_of_128_needs_no_more_graphs_and_no_more_room():
    def counted_at(batch):
        count = MemoryCount("full", "fp8", EngineOptions(max_batch_size=batch), H100, **TWO_LAYERS)
        gib = count.row()
        return len(count.run.tracer.graphs), gib["graphs"] + gib["largest_pass"]

    graphs, gib = counted_at(128)
    assert graphs == 48
    assert gib == pytest.approx(counted_at(64)[1], abs=0.01)
    assert gib < WORKING_BYTES / GIB - 0.75  # Each request's counts of tokens take another 2 MiB.


def test_freezing_costs_no_launch_of_its_own_and_the_entropys_schedule_stays_in_the_graph():
    frozen = two_layer_step(sampling={"freeze": True})
    cooled = two_layer_step(sampling={"temperature_schedule": "entropy"}, temperature_schedule="entropy")
    assert frozen.launches == two_layer_step().launches
    assert (frozen.graph_replays, frozen.host_syncs) == (1, 1)
    assert (cooled.graph_replays, cooled.host_syncs) == (1, 1)
