"""A user's own `deployments` folder beside ours, and a graph that is bound before Ray has started."""

import subprocess
import sys

import pytest
import ray

from deployments.app import build_graph
from serve_app.errors import StartupError
from tests.support.cluster import ROOT
from tests.support.manual import blocks


@pytest.mark.parametrize("has_init", [False, True])
def test_both_are_importable(tmp_path, has_init):
    (folder := tmp_path / "deployments").mkdir()
    (folder / "mine.py").write_text("")
    if has_init:
        (folder / "__init__.py").write_text(blocks("composing.md", "Your own `deployments` folder", "python")[0])
    command = [sys.executable, "-c", "import deployments.mine, deployments.logs"]
    assert subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}).returncode == 0


def test_binding_starts_no_ray_and_reads_no_variable(tiny_folder, monkeypatch):
    monkeypatch.setenv("EASEL_MODEL", "/absent")
    assert isinstance(build_graph(model=tiny_folder), ray.serve.Application)
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"api_keys": ["k"]}, "api_keys is for Easel's own port"),
        ({"max_adaptors": 1}, "Did you mean max_adapters"),
        ({"max_adapters": 1, "adapters": {"a": "x", "b": "y"}}, "adapters lists 2, and max_adapters is 1"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        build_graph(model="easel-demo", **settings)
