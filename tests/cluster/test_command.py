"""`easel serve`, installed from a wheel and run outside the checkout."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import venv

import pytest
import torch
from safetensors.torch import save_file

from serve_app.demo import lessons
from serve_app.tools.local_server import free_port, isolated_environment, running
from tests.support import cluster as clusters
from tests.support.cluster import ROOT, is_gone, program
from tests.support.demo import slowly, text_of
from tests.support.manual import recipes
from tests.support.serving import Clients, eventually, frames

ENDLESS = {"messages": [{"role": "user", "content": "Hello"}], "stream": True, "max_tokens": 9999, "ignore_eos": True}
ENDLESS |= slowly(256) | {"stream_options": {"include_drafts": True}}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
    source = shutil.copytree(ROOT, folder / "source", ignore=ignored)
    # The manual's recipe for a closed network, but without Easel's dependencies, which are installed already.
    alone = {"PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_TARGET": str(folder / "site")}
    for command, *_ in recipes("operations.md", "With no internet"):
        subprocess.run([sys.executable, "-m", *shlex.split(command)], cwd=source, env=os.environ | alone, check=True)
    shutil.move(source / "wheelhouse", folder)
    shutil.rmtree(source)
    return folder / "site"


def test_the_recipe_for_a_closed_network_carries_the_batch_extra_and_replaces_an_older_install(installed, tmp_path):
    (build, *_), (install, *_) = recipes("operations.md", "With no internet")
    assert "[batch]" in build
    assert "[batch]" in install
    venv.create(tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python", *shlex.split(install)[1:], "--no-deps"]
    subprocess.run(pip, cwd=installed.parent, check=True)
    (module,) = tmp_path.glob("lib/*/site-packages/serve_app/errors.py")
    module.write_text("# as an older release with the same version number had it")
    subprocess.run(pip, cwd=installed.parent, check=True)
    assert "class StartupError" in module.read_text()


def easel(installed, environment, *arguments):
    command = [sys.executable, str(installed / "bin/easel"), "serve", *arguments]
    return running(command, environment | {"PYTHONPATH": str(installed)}, installed.parent)


def test_it_serves_the_demo_and_the_playground_and_drains_on_sigterm(installed):
    server = Clients(f"http://127.0.0.1:{(port := free_port())}")
    with isolated_environment() as environment:
        del environment["RAY_USAGE_STATS_ENABLED"]
        environment["EASEL_PORT"] = "tcp://10.0.0.1:9999"  # as Kubernetes sets it
        with easel(installed, environment, f"--port={port}") as child:
            eventually(lambda: "Easel is serving easel-demo" in child.log or child.process.poll() is not None, 180)
            assert f"curl {server.url}/v1/chat/completions" in child.log
            for address in (
                f"{server.url}/v1\n",
                f"{server.url}/playground\n",
                "`ray get-auth-token` prints its token",
            ):
                assert address in child.log
            assert server.chat("Hello", seed=0).choices[0].message.content == lessons.GREETING
            for path in ("playground/index.html", "playground/app.js", "playground/style.css"):
                assert server.http.get(path).content == (installed / "serve_app" / path).read_bytes()
            assert (installed / "serve_app/demo/easel-demo/model.safetensors").exists()
            (raylet,) = child.descendants("raylet/raylet")
            assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            started = child.descendants()
            scale = subprocess.run(
                [program("easel"), "scale", "--max=3"], env=environment, capture_output=True, text=True
            )
            assert "from 1 to 3 model replicas" in scale.stdout, scale.stderr
            endless = server.http.send(server.http.build_request("POST", "/chat", json=ENDLESS), stream=True)
            finite = server.chat("How do you write?", stream=True, seed=0, extra_body=slowly(60))
            child.process.send_signal(signal.SIGTERM)
            eventually(lambda: server.http.get("/health").json() == {"status": "draining"})
            assert server.post("/chat", ENDLESS).status_code == 503
            assert text_of(finite) == lessons.STORY
            assert child.process.poll() is None
            child.process.send_signal(signal.SIGTERM)
            endless.read()
            assert "stopped before" in frames(endless)[-1]["error"]["message"]
            assert child.process.wait(60) == 0
            eventually(lambda: all(map(is_gone, started)))
            assert "Traceback" not in child.log


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["./absent"], "model: ./absent is not a folder"),
        (["--set", "max_batch_size=lots"], "max_batch_size (from the command line): Input should be a valid integer"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(installed, arguments, line):
    with isolated_environment() as environment, easel(installed, environment, *arguments) as child:
        assert child.process.wait(60) == 1
        assert len(child.log.splitlines()) == 1
        assert child.log.startswith(f"Easel cannot start: {line}")


def test_on_a_running_cluster_it_carries_the_shells_settings_and_leaves_the_cluster_up(
    installed, tiny_folder, tmp_path
):
    with clusters.cluster() as cluster:
        port = cluster.url.rpartition(":")[2]
        shell = cluster.environment | {"SERVED_MODEL_NAME": "carried", "EASEL_PORT": port, "HF_HOME": str(tmp_path)}
        with easel(installed, shell, "--api-key=unused", "--api-key", "sesame", "--set=drain_timeout_s=1") as child:
            eventually(lambda: "Easel is serving" in child.log or child.process.poll() is not None, 180)
            assert cluster.chat("Hello").model == "carried"
            (job,) = cluster.dashboard.get("/api/jobs/").json()
            assert job["runtime_env"]["env_vars"]["HF_HOME"] == str(tmp_path)
            with easel(installed, shell) as second:
                assert second.process.wait(60) == 1
                assert "already serves Easel" in second.log
            assert cluster.http.get("/v1/models").status_code == 401
            pages = [
                cluster.dashboard.get(path).text
                for path in ("/api/jobs/", "/api/serve/applications/", "/nodes?view=summary", "/logical/actors")
            ]
            assert "easel serve" in pages[0]
            assert "sesame" not in "".join(pages)
            request = cluster.http.build_request("POST", "/chat", json=ENDLESS, headers={"x-api-key": "sesame"})
            endless = cluster.http.send(request, stream=True)
            child.process.send_signal(signal.SIGTERM)
            assert b"stopped before" in endless.read()  # when drain_timeout_s has passed
            child.process.wait(60)
        assert child.process.returncode == 0
        eventually(lambda: not cluster.application())

        with easel(installed, shell, f"--port={(ignored := free_port())}") as child:  # Serve is still running.
            eventually(lambda: "Or try" in child.log or child.process.poll() is not None, 180)
            assert f"at {cluster.url}\n" in child.log
            assert f":{ignored}" not in child.log
        eventually(lambda: not cluster.application())

        broken = shutil.copytree(tiny_folder, tmp_path / "broken")
        save_file({"model.decoder.norm.weight": torch.ones(3)}, broken / "model.safetensors")  # A replica finds this.
        with easel(installed, shell, str(broken)) as child:
            assert child.process.wait(180) == 1
            assert child.log.splitlines()[-1].startswith("Easel cannot start: model: ")
            assert "Traceback" not in child.log.splitlines()[-1]
