"""Start-up on machines with stand-ins for NVIDIA's libraries, from which Ray counts its GPUs too."""

import json

import pytest

from serve_app.checkpoints.checkpoint import PUBLISHED_MODEL
from serve_app.tools.local_server import free_port, isolated_environment, running
from tests.support import cluster as clusters
from tests.support import nvidia
from tests.support.cluster import ROOT, program, serve_run
from tests.support.hub import serving_hub
from tests.support.machines import write_published
from tests.support.nvidia import DISPLAY, H100
from tests.support.serving import eventually

OLD_DRIVER = "NVIDIA's driver 535.183.01 supports CUDA 12.2"


@pytest.fixture
def online(tiny_folder, tmp_path):
    """The variables for a hub that has Google's checkpoint. No test may fetch its weights."""
    with serving_hub() as hub:
        hub.publish(PUBLISHED_MODEL, write_published(tmp_path / "published", tiny_folder))
        yield {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def refusal(variables, *arguments):
    with (
        isolated_environment() as environment,
        running([program("easel"), *arguments], environment | variables, ROOT) as child,
    ):
        assert child.process.wait(120) == 1
        return child.log.splitlines()[-1]


def test_easel_serve_does_not_wait_for_a_gpu_that_its_own_cluster_will_never_have(online, tmp_path):
    broken = nvidia.install(tmp_path / "driver", H100, cuda_error=803)
    line = refusal(online | broken, "serve", PUBLISHED_MODEL, f"--port={free_port()}")
    assert line.startswith("Easel cannot start: NVIDIA's driver does not start (CUDA error 803)")


def test_easel_batch_names_an_old_driver(online, tmp_path):
    request = {"custom_id": "a", "url": "/v1/responses", "body": {"input": "Hello"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(request))
    files = [str(tmp_path / name) for name in ("in.jsonl", "out.jsonl")]
    old = nvidia.install(tmp_path / "driver", H100, driver="535.183.01")
    assert OLD_DRIVER in refusal(online | old, "batch", *files, f"--model={PUBLISHED_MODEL}")


def test_serve_run_with_no_model_does_not_serve_the_toy_beside_a_gpu(online, tmp_path):
    with serve_run(online | nvidia.install(tmp_path / "driver", H100, driver="535.183.01")) as server:
        eventually(lambda: "Easel cannot start" in server.child.log, 120)
        assert f"Easel cannot start: {OLD_DRIVER}" in server.child.log
        assert "run `easel serve easel-demo`" in server.child.log


def test_the_cards_that_count_are_those_that_ray_was_given(online, tmp_path):
    variables = online | nvidia.install(tmp_path / "driver", H100, DISPLAY) | {"CUDA_VISIBLE_DEVICES": "1"}
    assert "3.1 GiB of free GPU memory" in refusal(variables, "serve", PUBLISHED_MODEL, f"--port={free_port()}")


def test_a_head_needs_no_driver_and_a_replica_on_a_later_node_checks_before_it_downloads(online, tmp_path):
    with clusters.cluster(online) as head:
        head.deploy(wait=False, model=PUBLISHED_MODEL)
        eventually(lambda: head.replicas(state="STARTING"), 120)
        head.environment |= nvidia.install(tmp_path / "driver", H100, driver="535.183.01")
        head.add_gpu_node(gpus=1)
        assert head.settled() == "DEPLOY_FAILED"
        assert OLD_DRIVER in head.application()["deployments"]["Model"]["message"]
