import json
import subprocess
import sys

import pytest

from serve_app.engine.model import layers
from serve_app.tools import bench, hardware, scenarios, shapes, verify


@pytest.mark.parametrize("flags", [[], ["--dtype=bfloat16"], ["--quantization=fp8"]])
def test_verify_passes_a_right_engine(capsys, flags):
    assert verify.main(["easel-demo", "--device=cpu", *flags]) == 0
    assert "Easel agrees with transformers." in capsys.readouterr().out


def test_verify_fails_a_wrong_one(tiny_folder, monkeypatch, capsys):
    monkeypatch.setattr(layers, "rotate", lambda heads, rotation: heads)
    assert verify.main([str(tiny_folder), "--device=cpu"]) == 1
    assert "MISMATCH" in capsys.readouterr().out
    assert verify.main(["./absent"]) == 2


def test_the_benchmark_reports_every_figure_as_a_table_and_as_json(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(shapes, "_LAYOUT", shapes._LAYOUT | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    monkeypatch.setattr(shapes, "CANVAS", 8)
    monkeypatch.setattr(scenarios, "_SYSTEM_PROMPT", 100)
    monkeypatch.setattr(hardware, "measure_limits", lambda device, dtype: hardware.Limits(1e10, 1e11))
    flags = ["--device=cpu", "--quantization=fp8", "--steps=2", "--repeats=1", f"--json={tmp_path / 'out.json'}"]
    assert bench.main([*flags, "--scenarios", "step", "prefix"]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())
    steps = [row for row in rows if row["scenario"] == "step"]
    assert [(row["routing"], row["batch"]) for row in steps] == [("even", 1), ("even", 4), ("skewed", 1), ("skewed", 4)]
    assert steps[3]["experts_read"] < steps[1]["experts_read"] / 2
    assert rows[-1]["reused"] == 1
    assert 0.01 < rows[1]["error_of_a_layers_experts"] < 0.08
    assert "over_floor" in capsys.readouterr().out


def test_the_engine_and_the_tools_import_without_the_servers_dependencies():
    blocked = ["ray", "pydantic", "fastapi", "llguidance", "jsonschema", "redis"]
    modules = "serve_app.tools.scenarios, serve_app.tools.verify, tests.conftest, tests.gpu.test_cuda"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules |= dict.fromkeys({blocked}); import {modules}"], check=True
    )
