import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from serve_app.engine.kernels import attention
from serve_app.tools import bench, causal, hardware, host, scenarios, shapes, verify
from serve_app.tools.contestants import Easel, Transformers


@pytest.fixture
def short_prompts(monkeypatch):
    monkeypatch.setattr(verify, "_CONVERSATIONS", {"tool": verify._CONVERSATIONS["tool"]})


def test_verify_passes_a_right_engine(capsys):
    assert verify.main(["easel-demo", "--device=cpu"]) == 0
    printed = capsys.readouterr().out
    assert "image" in printed
    assert "Easel agrees with transformers." in printed


def test_verify_compares_a_quantised_checkpoint_with_its_original(quantized_folders, short_prompts, capsys):
    folder, twin = map(str, quantized_folders("int4"))
    assert verify.main([folder, "--device=cpu"]) == 2
    assert "name its unquantised original with --reference" in capsys.readouterr().err
    assert verify.main([folder, "--device=cpu", f"--reference={twin}"]) == 0
    assert verify.main([folder, "--device=cpu", f"--reference={quantized_folders('fp8')[1]}"]) == 1


@pytest.mark.parametrize(
    "flag", ["--dtype=bfloat16", "--quantization=fp8", "--quantization=nvfp4", "--dense-quantization=fp8"]
)
def test_verify_allows_for_rounding(short_prompts, flag):
    assert verify.main(["easel-demo", "--device=cpu", flag]) == 0


@pytest.mark.parametrize(("replaced", "agrees"), [(0, True), (3, False)])
def test_verify_tells_a_noisy_checkpoint_from_wrong_positions(replaced, agrees):
    generator = torch.Generator().manual_seed(0)
    expected, noise, unrelated = torch.randn(3, 2, 32, 500, generator=generator)
    sizes = torch.tensor([0.1] * 28 + [0.4, 0.6, 0.8, 1.1])  # as when bf16 tips a few rows to other experts
    found = expected + noise * sizes[:, None]
    found[0, :replaced] = unrelated[0, :replaced]
    probe = verify._Probe(None, [0] * 32, expected, noise=sizes.expand(2, -1) / 2)
    assert verify._judge(found, probe, "half")["agrees"] == agrees


def test_verify_fails_a_wrong_one(tiny_folder, short_prompts, monkeypatch, capsys):
    monkeypatch.setattr(attention, "_rotate", lambda heads, weight, rotation: heads * weight)
    assert verify.main([str(tiny_folder), "--device=cpu"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_verify_refuses_what_it_cannot_compare():
    assert verify.main(["./absent"]) == 2
    assert verify.main(["easel-demo", "--device=cpu", "--sparse-conditioning"]) == 2


@pytest.mark.parametrize(
    ("flag", "count", "scale"),
    [
        ("--dtype=float32", 14, 1),
        ("--dtype=bfloat16", 1, 1),
        ("--quantization=fp8", 2, 1),
        ("--quantization=nvfp4", 2, 1),
        ("--dtype=float32", 1, torch.nan),
    ],
)
def test_verify_fails_a_few_wrong_positions(short_prompts, monkeypatch, flag, count, scale):
    right = verify.our_logits

    def with_noise(*inputs, **fields):
        logits = right(*inputs, **fields).clone()
        logits[1, :count] = torch.randn_like(logits[1, :count]) * logits.std() * scale + logits.mean()
        return logits

    monkeypatch.setattr(verify, "our_logits", with_noise)
    assert verify.main(["easel-demo", "--device=cpu", flag]) == 1


@pytest.fixture
def small_benchmark(monkeypatch, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
    monkeypatch.setattr(shapes, "_LAYOUT", shapes._LAYOUT | layers)
    monkeypatch.setattr(shapes, "SHAPES", {"eighth": (16, {})})
    monkeypatch.setattr(shapes, "_WIDTHS", dict.fromkeys(shapes._WIDTHS, 512))
    monkeypatch.setattr(shapes, "CANVAS", 32)
    monkeypatch.setattr(shapes, "PUBLISHED_VOCABULARY", 2**14)
    monkeypatch.setattr(causal, "REPLY_TOKENS", 32)
    monkeypatch.setattr(host, "_PASSES", 14)
    monkeypatch.setattr(host, "_SEEDS", [0])
    monkeypatch.setattr(scenarios, "_SYSTEM_PROMPT", 100)
    monkeypatch.setattr(scenarios, "_LONG_PROMPTS", (200,))
    monkeypatch.setattr(scenarios, "_CLIENTS", [(5, 2), (9, 1)])
    monkeypatch.setattr(hardware, "measure_limits", lambda device, dtype: hardware.HardwareLimits(1e10, 1e11))

    def run(*flags):
        assert bench.main(["--device=cpu", "--steps=2", f"--json={tmp_path / 'out.json'}", *flags]) == 0
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_the_benchmark_reports_every_figure_and_does_without_ray(small_benchmark, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    rows = small_benchmark("--layout", "fp8", "--repeats=1", "--contexts", "20", "70", "--scenarios", "all")
    steps = [row for row in rows if row["scenario"] == "step"]
    last = {row["scenario"]: row for row in rows}
    assert list(last) == [
        *(
            "setup",
            "settings",
            "host",
            "look-ahead",
            "fp8",
            "engine",
            "limits",
            "step",
            "prefill",
            "clients",
            "load",
            "prefix",
            "long",
            "memory",
        ),
        *("costs", "causal", "drafts", "demo drafts"),
        *(f"profile of a {kind} after {count} tokens" for count in (20, 70) for kind in ("step", "causal token")),
    ]
    useless, right = (row for row in rows if row["scenario"] == "drafts")
    assert useless["accepted"] < right["accepted"]
    assert right["accepted"] == right["tokens"] - right["passes"]
    assert [(row["context"], row["batch"]) for row in steps] == [(20, 1), (20, 8), (70, 1), (70, 8)]
    assert 70 < steps[-1]["experts_reached"] <= 84
    assert last["prefix"]["reused"] == 1
    assert 0.01 < last["fp8"]["error_of_a_layers_experts"] < 0.08
    printed = capsys.readouterr()
    assert "floor_ms" in printed.out
    assert "need Ray" in printed.err


def test_the_profile_has_each_kernel_of_a_step_beside_its_floor(small_benchmark):
    flags = "--profile", "--contexts=20", "--repeats=1", "--quantization=nvfp4", "--dense-quantization=fp8"
    *rows, total = (row for row in small_benchmark(*flags) if row["scenario"] == "profile of a step after 20 tokens")
    by_kernel = {row["kernel"].strip(): row for row in rows}
    assert by_kernel["nvfp4 experts"]["calls"] == 2
    assert by_kernel["fp8 product, 32 to 64"]["calls"] == 2
    assert by_kernel["attention, heads of 16"]["calls"] == 1
    assert by_kernel["attention, heads of 32"]["calls"] == 1
    head_flops = 2 * 2 * 32 * 32 * 1024
    assert by_kernel["head, sampler and conditioning"]["floor_ms"] == pytest.approx(1000 * head_flops / 1e11)
    assert [row["ms"] for row in rows] == sorted((row["ms"] for row in rows), reverse=True)
    assert total["ms"] == pytest.approx(sum(row["ms"] for row in rows))


def test_the_4_bit_formats_are_timed_in_turns_with_bf16(small_benchmark, monkeypatch):
    timed = []

    def ms(self, jobs, passes):
        layer = self.core.model.weights.layers[0]
        timed.append((jobs[0].sampling.decoding or "diffusion", layer.moe.down.format, layer.qkv.matrix.format))
        return {"plain": 10.0, "nvfp4": 12.0, "int4": 9.0}[layer.moe.down.format]

    monkeypatch.setattr(Easel, "_pass_ms", ms)
    rows = small_benchmark("--scenarios=formats", "--contexts=20", "--repeats=2")[-3:]
    assert [(row["weights"], row["step_over_bf16"], row["token_ms"]) for row in rows] == [
        ("bf16", 1, 10),
        ("nvfp4", 1.2, 12),
        ("int4", 0.9, 9),
    ]
    layouts = [("plain", "plain"), ("nvfp4", "plain"), ("int4", "int4")]
    assert timed == [(decoding, *layout) for decoding in ("diffusion", "causal") for layout in layouts] * 2


def test_the_hosts_benchmark_does_the_work_that_it_names(small_benchmark):
    rows = [
        row for row in small_benchmark("--scenarios=host", "--contexts=600", "--repeats=1") if row["scenario"] == "host"
    ]
    passes = {row["work"].strip(): row["passes"] for row in rows if row["batch"] == 8}
    assert passes["diffusion"] == 13
    assert passes["causal"] >= 13
    assert passes["with penalties"] >= 13
    assert passes["copied drafts"] < 600 / 15
    assert passes["predicted drafts"] < 600 / 15


@pytest.mark.parametrize(("flag", "format"), [("--quantization=nvfp4", "nvfp4"), ("--layout=int4", "int4")])
def test_the_benchmark_reports_the_error_of_4_bits(small_benchmark, flag, format):
    rows = {
        row["scenario"]: row for row in small_benchmark(flag, "--repeats=1", "--contexts=20", "--scenarios=prefill")
    }
    assert 0.1 < rows[format]["error_of_a_layers_experts"] < 0.25


def test_rounds_alternate_with_transformers_at_its_fastest_and_rows_come_as_they_end(
    small_benchmark, monkeypatch, capsys
):
    calls = []

    def ours(self, context, steps, batch):
        calls.append((batch, capsys.readouterr().out.count("float32")))
        return 10.0

    def theirs(self, context, steps):
        calls.append("theirs" if context == 20 else None)
        return {torch.float32: 30.0, torch.bfloat16: 90.0}[self.model.dtype]

    monkeypatch.setattr(Easel, "step_ms", ours)
    monkeypatch.setattr(Transformers, "step_ms", theirs)
    *_, alone, _ = small_benchmark("--repeats=2", "--contexts=20", "--scenarios=step")
    assert alone["transformers_in"] == "float32"
    assert alone["speedup"] == 3
    choosing_a_precision = ["theirs"] * 4
    assert list(filter(None, calls)) == [(1, 0), *choosing_a_precision, "theirs", (1, 0), "theirs", (8, 1), (8, 0)]


def test_the_engine_and_the_tools_import_without_the_servers_dependencies():
    blocked = ["ray", "pydantic", "fastapi", "llguidance", "jsonschema", "redis"]
    modules = "serve_app.tools.scenarios, serve_app.tools.verify, tests.conftest, tests.gpu.test_cuda"
    program = f"import sys; sys.modules |= dict.fromkeys({blocked}); import {modules}"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
