import logging
from contextlib import nullcontext

import pytest

from deployments.choice import default_model, gpus_for_replica, require_room
from deployments.nodes import Node
from deployments.router import is_clearly_busier
from serve_app.checkpoint import DEMO_MODEL, PUBLISHED_MODEL, Checkpoint
from serve_app.errors import StartupError
from serve_app.model_files.footprint import PUBLISHED
from serve_app.settings import Settings
from serve_app.tools.shapes import config_of
from tests.support.checkpoints import edit_json


def node(*mebibytes, has_weights=True):
    """With cards of the sizes that nvidia-smi gives."""
    return Node(tuple(size * 2**20 for size in mebibytes), has_weights=has_weights)


H100, L40S, A100, RTX_5090, RTX_4090, L4, T4 = 81_559, 46_068, 40_960, 32_607, 24_564, 23_034, 15_360


@pytest.mark.parametrize(
    ("settings", "nodes", "quantization"),
    [
        ({}, [node(H100)], None),
        ({}, [node(L40S, L40S)], "fp8"),
        ({}, [node(A100)], "fp8"),
        ({}, [node(RTX_5090)], "fp8"),
        ({}, [node(RTX_4090)], "nvfp4"),
        ({}, [node(L4)], "nvfp4"),
        ({}, [node(H100), node(RTX_4090), node(T4)], "nvfp4"),
        ({"gpus_per_replica": 2}, [node(L40S, L40S), node(L4)], None),
        ({"quantization": "nvfp4"}, [node(H100)], "nvfp4"),
        ({"dtype": "float32"}, [node(H100)], "fp8"),
        ({}, [node(31_000)], "nvfp4"),
        ({"dense_quantization": "fp8"}, [node(31_000)], "fp8"),
    ],
)
def test_with_no_model_named_it_is_googles_with_the_lightest_quantization_that_fits(settings, nodes, quantization):
    chosen, model, _ = default_model(Settings(**settings), nodes)
    assert (model, chosen.quantization) == (PUBLISHED_MODEL, quantization)


@pytest.mark.parametrize(
    ("settings", "nodes", "obstacle"),
    [
        ({}, [], "no GPU"),
        ({}, [node()], "no GPU"),
        ({"revision": "v1"}, [node(H100, has_weights=False), node(T4)], "neither cached nor reachable"),
        ({}, [node(T4)], "Even with quantization: nvfp4 the weights take 17.6 GiB, so raise gpus_per_replica"),
        ({"quantization": "fp8"}, [node(RTX_4090)], "Set quantization to nvfp4"),
    ],
)
def test_otherwise_it_is_the_demo_and_says_why(settings, nodes, obstacle):
    chosen, model, reason = default_model(Settings(**settings), nodes)
    assert (model, chosen.revision, obstacle in reason) == (DEMO_MODEL, None, True)
    with pytest.raises(StartupError, match=f"adapters need a model.*{obstacle}"):
        default_model(Settings(**settings, adapters={"sql": "./sql"}), nodes)


@pytest.mark.parametrize(
    ("settings", "nodes", "way_out"),
    [
        ({}, [], None),
        ({}, [node(T4), node(H100)], None),
        ({}, [node(A100)], "Set quantization to fp8"),
        ({}, [node(RTX_4090)], "Set quantization to nvfp4, or name an NVFP4 or int4 checkpoint"),
        ({"quantization": "nvfp4"}, [node(L4)], None),
        ({"quantization": "nvfp4", "dtype": "float32"}, [node(L4)], "and dtype to bfloat16"),
        ({"quantization": "nvfp4"}, [node(20_480)], "use a larger card"),
        ({"quantization": "nvfp4", "dense_quantization": "fp8"}, [node(20_480)], None),
        ({"gpus_per_replica": 2}, [node(A100, A100)], None),
        ({"device": "cpu"}, [Node((), 32 * 2**30)], "32.0 GiB of memory. Set quantization to fp8"),
    ],
)
def test_a_named_model_that_cannot_fit_is_refused_from_its_config_alone(published_config, settings, nodes, way_out):
    with pytest.raises(StartupError, match=f"does not fit: .*{way_out}") if way_out else nullcontext():
        require_room(Settings(**settings), Checkpoint(str(published_config)), nodes)


def test_the_footprint_that_is_built_in_is_the_published_configs(published_folder):
    assert Checkpoint(str(published_folder)).footprint() == PUBLISHED


@pytest.fixture
def published_config(tmp_path):
    config_of("full").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", dtype="bfloat16")
    return tmp_path


@pytest.mark.parametrize(
    ("device", "large", "cluster_gpus", "gpus", "waits"),
    [
        ("auto", False, 0, 0, False),
        ("auto", False, 1, 1, False),
        ("auto", True, 0, 1, True),
        ("cuda", False, 0, 1, True),
        ("cpu", True, 4, 0, False),
    ],
)
def test_auto_takes_the_cpu_only_for_a_small_model_with_no_gpu(
    published_config, caplog, device, large, cluster_gpus, gpus, waits
):
    checkpoint = Checkpoint(str(published_config) if large else DEMO_MODEL)
    with caplog.at_level(logging.INFO):
        assert gpus_for_replica(Settings(device=device), checkpoint, cluster_gpus) == gpus
    assert ("Waiting for a GPU" in caplog.text) == waits


@pytest.mark.parametrize(
    ("home", "lightest", "leaves"), [(7, 0, False), (8, 5, False), (8, 4, True), (16, 0, True), (9, 9, False)]
)
def test_a_conversation_leaves_its_replica_only_if_that_is_clearly_busier(home, lightest, leaves):
    assert is_clearly_busier(home, lightest, batch_size=8) == leaves
