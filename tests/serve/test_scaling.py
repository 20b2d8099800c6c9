"""The scaling policy and a roll-out's arithmetic, without a cluster."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from deployments import ray_internals, scaling
from deployments.cli.running import CommandError, only_cluster
from deployments.cli.scale import changed
from deployments.model_selection import ModelSelection
from deployments.ray_internals import DeploymentConfig, DeploymentStatus, RunningReplica
from deployments.rollout import Predecessor, replicas_that_fit, scaling_options, user_config
from deployments.scaling import MOST_REPLICAS, ReplicaLimits, ScalingPolicy, set_limits
from serve_app.errors import StartupError
from serve_app.settings.schema import Settings

ONE = ReplicaLimits(1, 1)


@pytest.fixture(autouse=True)
def world(monkeypatch):
    def answered(result):
        answer = Future()
        if world.answers:
            answer.set_result(result)
        return answer

    world = SimpleNamespace(now=0, status="HEALTHY", has_external_scaler=False, answers=True)
    controller = SimpleNamespace(
        ask_for_status=lambda: answered(DeploymentStatus(world.status, "REPLICA_STARTUP_FAILED")),
        ask_about_external_scaler=lambda: answered(world.has_external_scaler),
    )
    remembered = {}
    monkeypatch.setattr(ray_internals, "remember", remembered.__setitem__)
    monkeypatch.setattr(ray_internals, "recall", remembered.get)
    monkeypatch.setattr(ray_internals.Controller, "of", lambda *names: controller)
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
        target, _ = policy(context)
        found.append(target)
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
    assert targets(world, policy, [0]) == [1]
    assert targets(world, policy, [0] * 6, names=[]) == [1] * 6


def test_what_an_external_scaler_sets_holds_whatever_the_load_and_the_limits(world):
    policy = ScalingPolicy("k", (1, 2), 0, 0)
    world.has_external_scaler = True
    assert targets(world, policy, [0] * 5, target=3) == [3] * 5
    assert targets(world, policy, [99] * 5, target=1) == [1] * 5
    assert targets(world, policy, [0] * 5, target=0) == [0] * 5
    world.has_external_scaler = False
    assert targets(world, policy, [0], target=0) == [1]


def test_a_number_that_somebody_else_set_holds_until_the_controller_says_that_nobody_may(world):
    policy = ScalingPolicy("k", (1, 1), 0, 0)
    assert targets(world, policy, [0]) == [1]
    world.answers = False
    assert targets(world, policy, [0] * 3, target=2) == [2] * 3


def test_a_roll_out_keeps_what_an_external_scaler_has_set(monkeypatch):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", lambda: {"a": 0})
    predecessor = Predecessor(DeploymentConfig(), [old_replica()] * 3, has_external_scaler=True)
    assert options_after(predecessor)[0]["initial_replicas"] is None  # Serve then keeps its target.


def test_a_bound_graph_never_waits_for_a_gpu_that_its_old_replica_may_hold(monkeypatch):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", lambda: {"a": 0})
    _, surge = options_after(Predecessor(is_known=False))
    assert surge == 0


def test_a_roll_out_keeps_one_place_free_until_the_old_replicas_have_gone(world):
    policy = ScalingPolicy("k", (1, 4), 0, 0, outgoing=["old"], most_beside_outgoing=3)
    assert targets(world, policy, [99], names=["old"]) == [3]
    assert targets(world, policy, [99], names=["new"]) == [4]


@pytest.mark.parametrize(
    ("least", "most", "expected"), [(5, None, (5, 5)), (0, None, (0, 4)), (None, 1, (1, 1)), (None, None, (2, 4))]
)
def test_a_limit_that_is_not_given_moves_only_as_it_must(least, most, expected):
    assert changed(ReplicaLimits(2, 4), least, most) == expected


def test_a_replica_needs_its_gpus_on_one_node():
    assert replicas_that_fit({"a": 1, "b": 1.0, "c": 5}, 2) == 2


def old_replica(gpus=1):
    return RunningReplica("old", "a", {"reserved_gpus": gpus})


def options_after(predecessor, limits=ONE, gpus=1, usable=None, **settings):
    """The autoscaling config, and the surge."""
    return scaling_options(ModelSelection(None, Settings(**settings), usable), limits, gpus, predecessor)


@pytest.mark.parametrize(("free", "held", "expected"), [(0, 0, 100), (0, 1, 100), (1, 1, 0), (0, 2, 0)])
def test_old_replicas_stop_first_only_if_that_makes_room(monkeypatch, free, held, expected):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", lambda: {"a": free})
    _, surge = options_after(Predecessor(None, [old_replica(held)]), gpus=2)
    assert surge == expected


@pytest.mark.parametrize(
    ("free", "running", "least", "initial", "expected"),
    [(1, 1, 1, 1, 100), (0, 2, 1, 2, 0), (1, 1, 2, 2, 0), (2, 3, 1, 3, 100)],
)
def test_a_roll_out_keeps_its_size_and_surges_only_if_it_can_finish(
    monkeypatch, free, running, least, initial, expected
):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", lambda: {"a": free})
    config, surge = options_after(Predecessor(None, [old_replica()] * running), ReplicaLimits(least, 4))
    assert config["initial_replicas"] == initial
    assert surge == expected


def test_scaled_limits_outlast_a_deploy_unless_it_changes_the_settings_limits(monkeypatch):
    def initial_replicas(predecessor, **settings):
        return options_after(predecessor, **settings)[0]["initial_replicas"]

    monkeypatch.setattr(ray_internals, "free_gpus_by_node", dict)
    first, _ = options_after(Predecessor())
    set_limits(first["policy"].policy_kwargs["key"], ReplicaLimits(3, 3))
    running = Predecessor(DeploymentConfig(autoscaling_config=SimpleNamespace(**first)))
    assert initial_replicas(running) == 3
    assert initial_replicas(running, max_replicas=1) == 1
    assert initial_replicas(Predecessor()) == 1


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
    with pytest.raises(CommandError, match=r"--address: a:1, b:2$"):
        run(("b:2", "/own"), ("a:1", "/own"), ("c:3", "/other"))


@pytest.mark.parametrize(("usable", "expected"), [(None, 100), (1, 0)])
def test_a_roll_out_does_not_count_on_a_card_that_cannot_serve(monkeypatch, usable, expected):
    monkeypatch.setattr(ray_internals, "free_gpus_by_node", lambda: {"a": 1})
    _, surge = options_after(Predecessor(None, [old_replica()]), usable=usable)
    assert surge == expected


def predecessor_with(monkeypatch, told):
    controller = SimpleNamespace(config=lambda: DeploymentConfig("old", told), running_replicas=list)
    controller.has_external_scaler = lambda: False
    monkeypatch.setattr(ray_internals.Controller, "of", lambda *names: controller)
    return Predecessor.of("easel", "new")


def test_a_deploy_takes_over_from_its_own_release(monkeypatch):
    assert predecessor_with(monkeypatch, user_config(SimpleNamespace(to_json=dict))).is_replaced


@pytest.mark.parametrize("told", [None, {"version": {}}, {"version": {}, "release": "0.0.1"}])
def test_a_deploy_over_another_release_is_refused(monkeypatch, told):
    with pytest.raises(StartupError, match=r"easel was deployed by another release of Easel.*Delete it"):
        predecessor_with(monkeypatch, told)
