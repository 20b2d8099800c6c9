import json
import logging
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from deployments import nodes
from deployments.cli.connection import hub_variables
from deployments.model_selection import default_model, gpus_for_replica, require_a_node
from deployments.nodes import Node, as_given
from deployments.ray_internals import RunningReplica
from deployments.rollout import Predecessor
from deployments.router import is_clearly_busier
from serve_app.checkpoints.checkpoint import DEMO_MODEL, PUBLISHED_MODEL, Checkpoint
from serve_app.checkpoints.footprint import GIB, PUBLISHED
from serve_app.checkpoints.memory_budget import Holding
from serve_app.engine.loading import placement
from serve_app.errors import StartupError
from serve_app.machine.gpus import Driver
from serve_app.machine.requirements import Requirements
from serve_app.settings.schema import Settings
from serve_app.tools.shapes import config_of
from tests.support.checkpoints import edit_json
from tests.support.machines import machine
from tests.support.nvidia import A100, DISPLAY, H100, L4, L40S, MIB, RTX_4090, RTX_5090, T4

NO_DRIVER = Node("head", 0, machine(has_gpu_hardware=True))


def node(*gpus, given=None, lent=0, holdings=(), can_get_weights=True, **changes):
    given = len(gpus) if given is None else given
    return Node("10.0.0.1", given, as_given(machine(*gpus, **changes), given, lent, dict(holdings)), can_get_weights)


@pytest.mark.parametrize(
    ("settings", "nodes", "quantization"),
    [
        ({}, [node(H100)], None),
        ({}, [node(H100, DISPLAY)], None),
        ({}, [node(H100.using(30_000))], "fp8"),
        ({}, [node(L40S, L40S)], "fp8"),
        ({}, [node(A100)], "fp8"),
        ({}, [node(RTX_5090)], "nvfp4"),
        ({"dense_quantization": "fp8"}, [node(RTX_5090)], "fp8"),
        ({"dense_quantization": "fp8"}, [node(RTX_5090.using(1500))], "nvfp4"),
        ({"max_context_length": 8000}, [node(RTX_5090)], "fp8"),
        ({}, [node(RTX_4090.using(1000))], "nvfp4"),
        ({}, [node(L4)], "nvfp4"),
        ({}, [node(H100), node(RTX_4090), node(T4)], "nvfp4"),
        ({"gpus_per_replica": 2}, [node(L40S, L40S), node(L4)], None),
        ({"tensor_parallel_size": 2}, [node(L40S, L40S), node(L4)], None),
        ({"tensor_parallel_size": 2}, [node(L4, L4)], "fp8"),
        ({"quantization": "nvfp4"}, [node(H100)], "nvfp4"),
        ({"dtype": "float32"}, [node(H100)], "fp8"),
    ],
)
def test_with_no_model_named_it_is_googles_with_the_lightest_quantization_that_fits(settings, nodes, quantization):
    chosen, model, _ = default_model(Settings(**settings), nodes)
    assert model == PUBLISHED_MODEL
    assert chosen.quantization == quantization


@pytest.mark.parametrize(
    ("nodes", "quantization"),
    [
        ([node(H100.using(79_000), lent=1)], None),  # Its replica is still starting, or is of an older release.
        ([node(H100.using(79_000), H100.using(30_000), lent=1)], "fp8"),
    ],
)
def test_what_ray_will_take_back_from_a_replica_counts_as_free(nodes, quantization):
    assert default_model(Settings(), nodes)[0].quantization == quantization


@pytest.mark.parametrize(
    ("gpu", "others_at_first", "used_later", "quantization"),
    [
        (L4, 0, L4.cuda_mib - 100, "nvfp4"),  # Its passes have taken all that the cache left them.
        (H100, 0, 79_000, None),
        (H100, 30_000, 79_000, "fp8"),
    ],
)
def test_a_redeploy_chooses_as_the_first_deploy_did(monkeypatch, gpu, others_at_first, used_later, quantization):
    assert default_model(Settings(), [node(gpu.using(others_at_first))])[0].quantization == quantization
    context = 800
    left = 2500
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: (left * MIB, gpu.cuda_mib * MIB))
    monkeypatch.setattr(
        torch.cuda, "memory_reserved", lambda card: (gpu.cuda_mib - others_at_first - context - left) * MIB
    )
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda card: SimpleNamespace(uuid="uuid-0", is_integrated=False)
    )
    reported = json.loads(json.dumps(placement.holdings([torch.device("cuda", 0)])))
    predecessor = Predecessor(replicas=[RunningReplica("old", "a", {"holdings": reported})])
    later = node(gpu.using(used_later), lent=1, holdings=predecessor.holdings)
    assert default_model(Settings(), [later])[0].quantization == quantization


def test_a_program_that_came_after_a_replica_does_not_count_as_the_replicas():
    small_replica = {"uuid-0": Holding(30_000 * MIB, H100.cuda_mib * MIB)}
    assert (
        default_model(Settings(), [node(H100.using(70_000), lent=1, holdings=small_replica)])[0].quantization == "fp8"
    )


@pytest.mark.parametrize("nodes", [[], [node()], [node(H100, given=0)]])
def test_with_no_gpu_it_is_the_demo(nodes):
    chosen, model, reason = default_model(Settings(revision="v1"), nodes)
    assert model == DEMO_MODEL
    assert chosen.revision is None
    assert "there is no GPU" in reason
    with pytest.raises(StartupError, match=r"adapters need a model.*no GPU"):
        default_model(Settings(adapters={"sql": "./sql"}), nodes)


@pytest.mark.parametrize(
    ("settings", "nodes", "cause"),
    [
        ({}, [NO_DRIVER], "no driver for it"),
        ({}, [node(given=1)], "there is no NVIDIA GPU"),
        ({}, [node(H100, driver=Driver((12, 2), "535.183.01"))], "Install driver 580"),
        ({}, [node(H100, can_get_weights=False), node(T4)], "neither cached nor reachable"),
        ({}, [node(T4)], "is too old"),
        ({}, [node(DISPLAY)], "Even with quantization: nvfp4 the weights take 17.6 GiB, so use a larger card"),
        ({}, [node(DISPLAY, H100, given=1)], "3.1 GiB of free GPU memory"),
        ({}, [node(H100.using(79_000))], "Other programs hold"),
        ({"quantization": "fp8"}, [node(RTX_5090)], "with 32,000 tokens.*Set quantization to nvfp4"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_start_up_and_the_demo_is_only_named(settings, nodes, cause):
    with pytest.raises(StartupError, match=f"{cause}.*run `easel serve easel-demo`"):
        default_model(Settings(**settings), nodes)


@pytest.mark.parametrize(
    ("settings", "nodes", "way_out"),
    [
        ({}, [node()], None),
        ({}, [NO_DRIVER], None),
        ({}, [node(T4), node(H100)], None),
        ({}, [node(H100, DISPLAY)], None),
        ({}, [node(A100)], "Set quantization to fp8"),
        ({}, [node(RTX_4090)], "Set quantization to nvfp4 .*, or name an NVFP4 or int4 checkpoint"),
        ({"quantization": "nvfp4"}, [node(L4)], None),
        ({"quantization": "nvfp4", "dtype": "float32"}, [node(L4)], "and dtype to bfloat16"),
        ({"quantization": "nvfp4"}, [node(DISPLAY)], "use a larger card"),
        ({"gpus_per_replica": 2}, [node(A100, A100)], None),
        ({"device": "cpu"}, [node(host_bytes=32 * GIB)], "32.0 GiB of memory. Set quantization to fp8"),
    ],
)
def test_a_named_model_that_cannot_fit_is_refused_from_its_config_alone(published_config, settings, nodes, way_out):
    needs = Requirements.of(Checkpoint(str(published_config)), Settings(**settings))
    with pytest.raises(StartupError, match=f"does not fit: .*{way_out}") if way_out else nullcontext():
        require_a_node(needs, nodes, may_grow=True)


def test_a_cluster_that_cannot_grow_does_not_wait_for_a_gpu():
    with pytest.raises(StartupError, match="no driver for it"):
        require_a_node(Requirements.of_named("gemma", PUBLISHED, Settings()), [NO_DRIVER], may_grow=False)


def test_a_named_model_that_leaves_a_short_context_is_served_with_a_warning(caplog):
    needs = Requirements.of_named("gemma", PUBLISHED, Settings(quantization="fp8"))
    require_a_node(needs, [node(A100)], may_grow=True)
    assert not caplog.text
    require_a_node(needs, [node(RTX_5090)], may_grow=True)
    assert "has room for only about" in caplog.text


@pytest.mark.parametrize(
    ("settings", "nodes", "most"),
    [
        ({}, [node(H100, H100)], None),
        ({}, [node(H100, DISPLAY), node(T4)], 1),
        ({"max_replicas": 3}, [node(H100, T4)], 3),
    ],
)
def test_by_default_no_replica_is_meant_for_a_card_that_cannot_hold_it(settings, nodes, most):
    named = Requirements.of_named("gemma", PUBLISHED, Settings(**settings))
    assert require_a_node(named, nodes, may_grow=True).max_replicas == most
    assert default_model(Settings(**settings), nodes)[0].max_replicas == most


def test_the_hubs_folders_reach_a_running_cluster_as_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = {"HF_HOME": "hf", "HF_HUB_CACHE": "/data/hub", "TRANSFORMERS_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}
    assert hub_variables(shell | {"EDITOR": "vi"}) == shell | {"HF_HOME": str(tmp_path / "hf")}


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


def test_a_bound_graph_that_is_built_before_ray_starts_does_not_count_its_own_old_replica(monkeypatch):
    monkeypatch.setattr(nodes, "_inspect_this_node", lambda *inputs: (machine(H100.using(76_000)), True))
    (bound,) = nodes.inspect_nodes(None, True, Predecessor(is_known=False).holdings)
    (served,) = nodes.inspect_nodes(None, True, Predecessor().holdings)
    assert bound.machine.cards[0].free_bytes > 70 * GIB > served.machine.cards[0].free_bytes


def test_ray_reserves_every_card_of_a_replicas_ranks():
    assert gpus_for_replica(Settings(tensor_parallel_size=4, device="cuda"), Checkpoint(DEMO_MODEL), 8) == 4
