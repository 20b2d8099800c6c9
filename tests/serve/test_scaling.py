"""The scaling policy and a roll-out's arithmetic, without a cluster."""

import re
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from deployments import ray_internals, scaling
from deployments.cli.scale import ScalingError, changed, only_cluster
from deployments.model_selection import ModelSelection
from deployments.rollout import Predecessor, replicas_that_fit, scaling_options
from deployments.scaling import MOST_REPLICAS, ReplicaLimits, ScalingPolicy, set_limits
from serve_app.settings.schema import Settings
from tests.support.cluster import ROOT


@pytest.fixture(autouse=True)
def world(monkeypatch):
    def ask_for_status():
        answer = Future()
        answer.set_result(SimpleNamespace(status=world.status, status_trigger="REPLICA_STARTUP_FAILED"))
        return answer

    world = SimpleNamespace(now=0, status="HEALTHY")
    remembered = {}
    monkeypatch.setattr(ray_internals, "remember", remembered.__setitem__)
    monkeypatch.setattr(ray_internals, "recall", remembered.get)
    monkeypatch.setattr(ray_internals.Controller, "of", lambda *names: SimpleNamespace(ask_for_status=ask_for_status))
    monkeypatch.setattr(ray_internals, "status_in", lambda status: status)
    monkeypatch.setattr(scaling, "time", SimpleNamespace(monotonic=lambda: world.now))
    return world


def targets(world, policy, loads, target=1, names=None, capacity=MOST_REPLICAS):
    """After each second, with that many requests."""
    found = []
    for load in loads:
        world.now += 1
        running = [SimpleNamespace(unique_id=name) for name in (range(target) if names is None else names)]
        context = SimpleNamespace(target_num_replicas=target, total_num_requests=load, running_replicas=running)
        context.current_num_replicas = len(running)
        context.capacity_adjusted_max_replicas = capacity
        context.app_name = "easel"
        context.deployment_name = "Model"
        context.config = SimpleNamespace(target_ongoing_requests=6)
        found.append(target := policy(context)[0])
    return found


def test_load_must_last_for_the_delay_and_the_limits_hold(world):
    policy = ScalingPolicy("k", (1, 3), upscale_delay_s=2, downscale_delay_s=3)
    assert targets(world, policy, [7, 7, 6, 7, 7, 7, 99, 99, 99, 0, 0, 0, 0]) == [1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3, 1]


def test_new_limits_apply_at_once(world):
    policy = ScalingPolicy("k", (1, 1), 600, 600)
    set_limits("k", ReplicaLimits(3, 4))
    assert targets(world, policy, [0]) == [3]
    set_limits("k", ReplicaLimits(0, 2))
    assert targets(world, policy, [99], target=3) == [2]
    assert targets(world, policy, [99], target=2, capacity=MOST_REPLICAS // 2) == [1]


@pytest.mark.parametrize("least", [0, 1])
def test_a_wake_that_serve_has_given_up_is_reset(world, least):
    policy = ScalingPolicy("k", (least, 1), 0, 0)
    world.status = "UPSCALING"
    assert targets(world, policy, [0] * 9, names=[]) == [1] * 9  # A slow start goes on, though its client has left.
    world.status = "UNHEALTHY"
    assert targets(world, policy, [0] * 6, names=[])[-3:] == [0] * 3
    world.status = "HEALTHY"
    assert targets(world, policy, [0] * 6, target=0, names=[])[-1] == least


def test_a_failed_deploy_and_a_replacement_that_serve_retries_are_left_alone(world):
    policy = ScalingPolicy("k", (1, 1), 0, 0)
    world.status = "DEPLOY_FAILED"
    assert targets(world, policy, [0] * 6, names=[]) == [1] * 6
    world.status = "UNHEALTHY"
    assert targets(world, policy, [0]) + targets(world, policy, [0] * 6, names=[]) == [1] * 7


def test_a_roll_out_keeps_one_place_free_until_the_old_replicas_have_gone(world):
    policy = ScalingPolicy("k", (1, 4), 0, 0, outgoing=["old"], most_beside_outgoing=3)
    assert [targets(world, policy, [99], names=[name]) for name in ("old", "new")] == [[3], [4]]


@pytest.mark.parametrize(
    ("least", "most", "expected"), [(5, None, (5, 5)), (0, None, (0, 4)), (None, 1, (1, 1)), (None, None, (2, 4))]
)
def test_a_limit_that_is_not_given_moves_only_as_it_must(least, most, expected):
    assert changed(ReplicaLimits(2, 4), least, most) == expected


def test_a_replica_needs_its_gpus_on_one_node():
    assert replicas_that_fit({"a": 1, "b": 1.0, "c": 5}, 2) == 2


@pytest.mark.parametrize(("free", "held", "surge"), [(0, 0, 100), (0, 1, 100), (1, 1, 0), (0, 2, 0), (0, None, 0)])
def test_old_replicas_stop_first_only_if_that_makes_room(monkeypatch, free, held, surge):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", lambda: {"a": free})
    old = SimpleNamespace(node_id="a", replica_metadata={} if held is None else {"reserved_gpus": held})
    assert (
        scaling_options(ModelSelection(None, Settings()), ReplicaLimits(1, 1), 2, Predecessor(None, [old]))[1] == surge
    )


@pytest.mark.parametrize(
    ("free", "running", "least", "expected"),
    [(1, 1, 1, (1, 100)), (0, 2, 1, (2, 0)), (1, 1, 2, (2, 0)), (2, 3, 1, (3, 100))],
)
def test_a_roll_out_keeps_its_size_and_surges_only_if_it_can_finish(monkeypatch, free, running, least, expected):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", lambda: {"a": free})
    old = SimpleNamespace(node_id="a", replica_metadata={"reserved_gpus": 1}, replica_id=SimpleNamespace(unique_id="r"))
    config, surge = scaling_options(
        ModelSelection(None, Settings()), ReplicaLimits(least, 4), 1, Predecessor(None, [old] * running)
    )
    assert (config["initial_replicas"], surge) == expected


def test_scaled_limits_outlast_a_deploy_unless_it_changes_the_settings_limits(monkeypatch):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", dict)
    first, _ = scaling_options(ModelSelection(None, Settings()), ReplicaLimits(1, 1), 1, Predecessor())
    set_limits(first["policy"].policy_kwargs["key"], ReplicaLimits(3, 3))
    running = Predecessor(SimpleNamespace(autoscaling_config=SimpleNamespace(**first)))
    deploys = [(Settings(), running), (Settings(max_replicas=1), running), (Settings(), Predecessor())]
    assert [
        scaling_options(ModelSelection(None, each), ReplicaLimits(1, 1), 1, old)[0]["initial_replicas"]
        for each, old in deploys
    ] == [
        3,
        1,
        1,
    ]


def test_rays_private_names_are_in_one_module():
    private = re.compile(r"ray[\w.]*\.(_\w|experimental)|from ray\S* import _|\b_blocking")
    assert [each.name for each in (ROOT / "deployments").glob("*.py") if private.search(each.read_text())] == [
        "ray_internals.py"
    ]


def test_scaling_never_guesses_between_clusters(monkeypatch):
    def run(*nodes):
        commands = [["raylet", f"--gcs-address={address}", f"--temp_dir={folder}/ray"] for address, folder in nodes]
        processes = [SimpleNamespace(info={"name": "raylet", "cmdline": each}) for each in (*commands, None)]
        monkeypatch.setattr("psutil.process_iter", lambda attributes: processes)
        return only_cluster()

    monkeypatch.setenv("RAY_TMPDIR", "/own")
    assert run() == "auto"
    assert run(("a:1", "/other"), ("a:1", "/other")) == "a:1"
    assert run(("a:1", "/other"), ("b:2", "/own")) == "b:2"
    with pytest.raises(ScalingError, match=r"--address: a:1, b:2$"):
        run(("b:2", "/own"), ("a:1", "/own"), ("c:3", "/other"))


@pytest.mark.parametrize(("usable", "surge"), [(None, 100), (1, 0)])
def test_a_roll_out_does_not_count_on_a_card_that_cannot_serve(monkeypatch, usable, surge):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", lambda: {"a": 1})
    old = SimpleNamespace(node_id="a", replica_metadata={"reserved_gpus": 1}, replica_id=SimpleNamespace(unique_id="x"))
    assert (
        scaling_options(ModelSelection(None, Settings(), usable), ReplicaLimits(1, 1), 1, Predecessor(None, [old]))[1]
        == surge
    )
