"""How a new config takes over from the model replicas that are running: how many it starts with, and in which order."""

import logging
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
from ray import cloudpickle
from ray.serve.config import AutoscalingPolicy

from deployments import ray_internals
from deployments.scaling import MOST_REPLICAS, POLICY, Limits, limits_under, policy_arguments
from serve_app.checkpoint import Checkpoint
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

MODEL = "Model"
_HOST_MEMORY_FACTOR = 2  # of the weights' size, for a second replica on a CPU


@dataclass(frozen=True)
class Predecessor:
    """The Model deployment as it is before this deploy. On a first deploy it is empty."""

    config: Any = None
    replicas: Sequence[Any] = ()
    is_replaced: bool = True  # False when a config that failed to build is rolled back

    @classmethod
    def of(cls, application: str, code_version: str | None) -> "Predecessor":
        controller = ray_internals.Controller.of(application, MODEL)
        if not controller or not (config := controller.config()):
            return cls()
        return cls(config, controller.running_replicas(), config.version != code_version)


def scaling_options(
    settings: Settings, starting: Limits, checkpoint: Checkpoint, gpus: int, predecessor: Predecessor
) -> tuple[dict[str, Any], int]:
    """The Model deployment's `autoscaling_config`, and its `max_surge_percent`."""
    key = _limits_key(settings, predecessor)
    initial = limits_under(key, starting).clamp(len(predecessor.replicas))
    room = _room(settings, checkpoint, gpus, predecessor.replicas)
    surges = room > max(initial, len(predecessor.replicas))
    delays = {"upscale_delay_s": settings.upscale_delay_s, "downscale_delay_s": settings.downscale_delay_s}
    arguments: dict[str, Any] = {"key": key, "starting": list(starting), **delays}
    if predecessor.replicas and predecessor.is_replaced:
        if surges:
            logger.info("Each old replica serves until its replacement is ready.")
            outgoing = [replica.replica_id.unique_id for replica in predecessor.replicas]
            arguments |= {"outgoing": outgoing, "most_beside_outgoing": room - 1}
        else:
            logger.warning("There is no room for another replica, so each old one stops before its replacement starts.")
    cloudpickle.register_pickle_by_value(ray_internals)  # With a runtime_env, the controller may lack Easel.
    config = {
        "min_replicas": 0,
        "initial_replicas": initial,
        "max_replicas": MOST_REPLICAS,
        "policy": AutoscalingPolicy(policy_function=POLICY, policy_kwargs=arguments),
    }
    return config | dict.fromkeys(delays, 0), 100 if surges else 0


def replicas_that_fit(free: Mapping[str, float], held: Sequence[tuple[str, int]], gpus: int) -> int:
    """In the free GPUs and those that the old replicas hold, by node. 0 unless one fits while they all still run."""
    total = Counter[str]({node: int(count) for node, count in free.items()})
    if max(total.values(), default=0) < gpus:
        return 0
    for node, count in held:
        total[node] += count
    return sum(count // gpus for count in total.values())


def _limits_key(settings: Settings, predecessor: Predecessor) -> str:
    """What `easel scale` has set outlasts a roll-out, unless that changes the limits in the settings."""
    given = f"limits/{settings.min_replicas}/{settings.max_replicas}/"
    key = (policy_arguments(predecessor.config) or {}).get("key", "")
    return key if key.startswith(given) else given + secrets.token_hex(8)


def _room(settings: Settings, checkpoint: Checkpoint, gpus: int, replicas: Sequence[Any]) -> int:
    if gpus:
        held = [(replica.node_id, replica.replica_metadata.get("reserved_gpus", 0)) for replica in replicas]
        return replicas_that_fit(ray_internals.free_gpus_by_node(), held, gpus)
    needed = _HOST_MEMORY_FACTOR * checkpoint.footprint().weight_bytes(settings.quantization, settings.dtype)
    return MOST_REPLICAS if psutil.virtual_memory().available >= needed * max(len(replicas), 1) else 0
