import logging

import pytest

from deployments.choice import GpuNode, gpus_for_replica, obstacle_to_published
from deployments.router import is_clearly_busier
from serve_app.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.settings import Settings
from serve_app.tools.shapes import config_of


@pytest.mark.parametrize(
    ("settings", "nodes", "obstacle"),
    [
        ({}, [GpuNode([80], True)], None),
        ({}, [], "no GPU"),
        ({}, [GpuNode([], False)], "no GPU"),
        ({}, [GpuNode([80], False), GpuNode([24], True)], "neither cached nor reachable"),
        ({}, [GpuNode([45, 45], True)], "has 45 (with quantization: fp8 it would fit)"),
        ({"quantization": "fp8"}, [GpuNode([40], True)], None),
        ({"gpus_per_replica": 2}, [GpuNode([45, 45], True)], None),
    ],
)
def test_the_published_model_needs_memory_and_weights(settings, nodes, obstacle):
    found = obstacle_to_published(Settings(**settings), nodes)
    assert found is None if obstacle is None else obstacle in found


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
    tmp_path, caplog, device, large, cluster_gpus, gpus, waits
):
    config_of("full").save_pretrained(tmp_path)
    checkpoint = Checkpoint(str(tmp_path) if large else DEMO_MODEL)
    with caplog.at_level(logging.INFO):
        assert gpus_for_replica(Settings(device=device), checkpoint, cluster_gpus) == gpus
    assert ("Waiting for a GPU" in caplog.text) == waits


@pytest.mark.parametrize(
    ("home", "lightest", "leaves"), [(7, 0, False), (8, 5, False), (8, 4, True), (16, 0, True), (9, 9, False)]
)
def test_a_conversation_leaves_its_replica_only_if_that_is_clearly_busier(home, lightest, leaves):
    assert is_clearly_busier(home, lightest, batch_size=8) == leaves
