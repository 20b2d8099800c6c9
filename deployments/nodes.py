"""Ask the cluster's nodes what they have. Ray counts GPUs, but knows neither their memory nor whether they work."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import ray_internals
from serve_app.checkpoints import hub, shards
from serve_app.checkpoints.memory_budget import Holding
from serve_app.checkpoints.repository import Repository
from serve_app.errors import StartupError
from serve_app.machine.inspection import Machine, inspect_machine

# So that a task which reserves no GPU still sees those that Ray was started with.
_SEES_THE_CARDS = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}


@dataclass(frozen=True)
class Node:
    address: str
    gpus: int  # by Ray's count
    machine: Machine  # with only the cards that Ray was given, and as they will be when it hands them out
    can_get_weights: bool = True


def folder_on_this_node() -> Path:
    """For files that are of use as long as the cluster runs."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), "easel")


def gpus_of_the_cluster() -> float:
    """Before `ray.init` this machine stands for the cluster, since `serve run` will start one here."""
    if ray.is_initialized():
        return ray.cluster_resources().get("GPU", 0)
    return len(inspect_machine(None).cards)


def inspect_nodes(repository: Repository, with_gpus: bool, holdings: Mapping[str, Holding] | None) -> list[Node]:
    """`holdings` is what this application's replicas hold of each card, or None if that cannot be known."""
    if not ray.is_initialized():
        machine, can_get_weights = _inspect_this_node(repository, with_gpus)
        if holdings is None:  # Its own old replicas may be what fills the cards. A new one checks again.
            machine = machine.emptied()
        return [Node("this machine", len(machine.cards), machine, can_get_weights)]
    nodes = [node for node in ray.nodes() if node["Alive"]]
    with_cards = [node for node in nodes if node["Resources"].get("GPU")]
    if with_gpus and with_cards:
        nodes = with_cards
    inspect = ray.remote(num_cpus=0, max_calls=1, runtime_env=_SEES_THE_CARDS)(_inspect_this_node)
    placements = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    tasks = [inspect.options(scheduling_strategy=each).remote(repository, with_gpus) for each in placements]
    try:
        found = ray.get(tasks)
    except RayTaskError as error:
        if isinstance(error.cause, StartupError):
            raise error.cause from None
        raise
    free_gpus = ray_internals.free_gpus_by_node()
    described = []
    for node, (machine, can_get_weights) in zip(nodes, found, strict=True):
        gpus = int(node["Resources"].get("GPU", 0))
        lent = gpus - int(free_gpus.get(node["NodeID"], 0))
        given = as_given(machine, gpus, lent, holdings or {})
        described.append(Node(node["NodeManagerAddress"], gpus, given, can_get_weights))
    return described


def as_given(machine: Machine, gpus: int, lent: int, holdings: Mapping[str, Holding]) -> Machine:
    """Ray gives a replica a card only once its holder has gone, so what it has lent out counts as free."""
    given = replace(machine, cards=machine.cards[:gpus])
    reported = sum(card.uuid in holdings for card in given.cards)
    return given.reclaiming(holdings, whole_cards=max(lent - reported, 0))


def _inspect_this_node(repository: Repository, with_gpus: bool) -> tuple[Machine, bool]:
    repository = repository.as_cached()
    machine = inspect_machine(repository, with_gpus)
    if machine.download is None or not machine.cards:
        return machine, machine.download is None
    # A hub that answers at all counts. If it then refuses or fails, start-up says why.
    return machine, hub.answers(repository.location, shards.INDEX, repository.revision)
