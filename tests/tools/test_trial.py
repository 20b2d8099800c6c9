"""The doctor's trial, on a CPU and at small widths."""

import re

import pytest

from serve_app.engine.kernels.cpu.experts import BatchedExperts
from serve_app.engine.options import EngineOptions
from serve_app.tools import shapes, trial
from serve_app.tools.contestants import Easel


def test_it_reports_the_kernels_and_a_step_and_what_that_means_in_tokens(tiny, monkeypatch):
    monkeypatch.setattr(Easel, "step_ms", lambda easel, context, steps: 10.0)
    kernels, graphs, step = trial.findings(tiny, EngineOptions(kv_cache_gb=0.01, cuda_graphs=False), context=20)
    assert kernels["ok"]
    assert graphs["ok"]
    assert step["ok"]
    assert f"experts: {BatchedExperts.name}" in kernels["detail"]
    assert re.fullmatch(r"10.0 ms after 20 tokens.* 57 tokens a second", step["detail"])


def test_a_kernel_that_falls_back_fails_the_check(tiny, monkeypatch):
    right = BatchedExperts.apply
    monkeypatch.setattr(BatchedExperts, "apply", lambda *inputs: 1.1 * right(*inputs))
    kernels, *_ = trial.findings(tiny, EngineOptions(kv_cache_gb=0.01), context=20)
    assert not kernels["ok"]
    assert "For experts, torch's grouped products failed its self-check" in kernels["detail"]


@pytest.mark.parametrize(
    ("layout", "options", "formats"),
    [
        ("bf16", {}, ("plain", "plain", "plain")),
        ("bf16", {"quantization": "nvfp4", "dense_quantization": "fp8"}, ("nvfp4", "fp8", "fp8")),
        ("int4", {"quantization": "fp8"}, ("int4", "int4", "plain")),
    ],
)
def test_its_model_has_the_published_depth_and_the_formats_that_would_be_served(monkeypatch, layout, options, formats):
    widths = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "head_dim": 16}
    monkeypatch.setitem(shapes.SHAPES, "six-layers", (8, shapes.ONE_PERIOD | widths))
    monkeypatch.setattr(shapes, "PUBLISHED_VOCABULARY", 1024)
    layers = trial.random_model(layout, EngineOptions(**options)).weights.layers
    assert len(layers) == 30
    assert {(each.moe.down.format, each.qkv.matrix.format, each.dense.down.matrix.format) for each in layers} == {
        formats
    }
