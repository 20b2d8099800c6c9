"""How a new config takes over from the model replicas that are running: how many it starts with, and in which order."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import psutil
from ray import cloudpickle
from ray.serve.config import AutoscalingPolicy

from deployments import ray_internals
from deployments.model_selection import ModelSelection
from deployments.model_version import ModelVersion
from deployments.ray_internals import DeploymentConfig, RunningReplica
from deployments.scaling import MOST_REPLICAS, POLICY, ReplicaLimits, limits_under, policy_arguments
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.memory_budget import Holding
from serve_app.errors import StartupError
from serve_app.settings.schema import Settings

logger = logging.getLogger(__name__)

MODEL = "Model"
_HOST_MEMORY_FACTOR = 2  # of the weights' size, for a second replica on a CPU


@dataclass(frozen=True)
class Predecessor:
    """The Model deployment as it is before this deploy. On a first deploy it is empty."""

    config: DeploymentConfig | None = None
    replicas: Sequence[RunningReplica] = ()
    is_replaced: bool = True  # False when a config that failed to build is rolled back
    next_code_version: str | None = None  # Serve's digest of the config that is being deployed
    has_external_scaler: bool = False
    is_known: bool = True  # A graph in someone else's application cannot tell which deployment it will replace.

    @classmethod
    def of(cls, application: str, code_version: str | None) -> "Predecessor":
        controller = ray_internals.Controller.of(application, MODEL)
        if controller is None:
            return cls()
        config = controller.config()
        if config is None:
            return cls()
        _require_this_release(application, config)
        is_replaced = config.code_version != code_version
        return cls(config, controller.running_replicas(), is_replaced, code_version, controller.has_external_scaler())

    def next_version(self, checkpoint: Checkpoint, settings: Settings) -> ModelVersion:
        """What a roll-back keeps also keeps its version, whatever has become of its files."""
        reports = (replica.report for replica in self.replicas)
        kept = [each["version"] for each in reports if each["code_version"] == self.next_code_version]
        # It may be asleep, with no replica to ask.
        if not self.is_replaced and self.config and self.config.user_config:
            kept.append(self.config.user_config["version"])
        for version in map(ModelVersion.from_json, kept):
            if version.checkpoint.model == checkpoint.model:
                return version
        return ModelVersion.of(checkpoint, settings)

    @property
    def holdings(self) -> dict[str, Holding] | None:
        """Of each card, by its UUID."""
        if not self.is_known:
            return None
        holdings = {}
        for replica in self.replicas:
            for card, sizes in replica.report["holdings"].items():
                holdings[card] = Holding(*sizes)
        return holdings


def user_config(version: ModelVersion) -> dict[str, Any]:
    """What the Model deployment tells the ingress, and the next deploy, about itself."""
    return {"version": version.to_json(), "release": _this_release()}


def _this_release() -> str:
    try:
        return metadata.version("easel-serve")
    except metadata.PackageNotFoundError:  # A runtime_env can bring the source without installing it.
        return "source"


def is_of_this_release(config: DeploymentConfig) -> bool:
    return (config.user_config or {}).get("release") == _this_release()


def _require_this_release(application: str, config: DeploymentConfig) -> None:
    """Replicas send each other pickled objects, whose classes another release may not have."""
    if not is_of_this_release(config):
        raise StartupError(
            f"the application {application} was deployed by another release of Easel, whose replicas cannot work with "
            "this one's. Delete it, and then deploy again. `serve shutdown` deletes every application. A `user_config` "
            "in a `deployments:` entry for the Model has the same effect, so remove any"
        )


def scaling_options(
    choice: ModelSelection, starting: ReplicaLimits, gpus: int, predecessor: Predecessor
) -> tuple[dict[str, Any], int]:
    """The Model deployment's `autoscaling_config`, and its `max_surge_percent`."""
    settings = choice.settings
    key = _limits_key(settings, predecessor)
    initial = _initial_replicas(key, starting, predecessor)
    may_be_taken = gpus > 0 and not predecessor.is_known  # The old replicas may hold every GPU.
    room = 0 if may_be_taken else _room(settings, choice.checkpoint, gpus, predecessor.replicas)
    if choice.usable_replicas is not None:  # Ray counts a display card as free.
        room = min(room, choice.usable_replicas)
    has_room = room > max(initial or 0, len(predecessor.replicas))
    # If stopping them all would not make room either, the old replicas may as well serve until a GPU comes.
    waits_for_a_gpu = gpus > 0 and not may_be_taken and not replicas_that_fit(_reclaimable(predecessor.replicas), gpus)
    surges = has_room or waits_for_a_gpu
    delays = {"upscale_delay_s": settings.upscale_delay_s, "downscale_delay_s": settings.downscale_delay_s}
    arguments: dict[str, Any] = {"key": key, "starting": list(starting), **delays}
    if predecessor.replicas and predecessor.is_replaced:
        if has_room:
            logger.info("Each old replica serves until its replacement is ready.")
            outgoing = [replica.id for replica in predecessor.replicas]
            arguments |= {"outgoing": outgoing, "most_beside_outgoing": room - 1}
        elif surges:
            logger.warning("No node has %d GPUs for a new replica. The old ones serve until one does.", gpus)
        else:
            logger.warning("There is no room for another replica, so each old one stops before its replacement starts.")
    cloudpickle.register_pickle_by_value(ray_internals)  # With a runtime_env, the controller may lack Easel.
    config = {
        "min_replicas": 0,
        "initial_replicas": initial,
        "max_replicas": MOST_REPLICAS,
        "policy": AutoscalingPolicy(policy_function=POLICY, policy_kwargs=arguments),
    }
    config |= dict.fromkeys(delays, 0)  # The policy applies them itself.
    surge_percent = 100 if surges else 0
    return config, surge_percent


def replicas_that_fit(gpus_by_node: Mapping[str, float], gpus: int) -> int:
    return sum(int(count) // gpus for count in gpus_by_node.values())


def _initial_replicas(key: str, starting: ReplicaLimits, predecessor: Predecessor) -> int | None:
    """With None, Serve keeps the number that it was aiming for."""
    if predecessor.config is None:
        return starting.clamp(len(predecessor.replicas))
    if predecessor.has_external_scaler:
        return None
    return limits_under(key, starting).clamp(len(predecessor.replicas))


def _limits_key(settings: Settings, predecessor: Predecessor) -> str:
    """What `easel scale` has set outlasts a roll-out, unless that changes the limits in the settings."""
    given = f"limits/{settings.min_replicas}/{settings.max_replicas}/"
    key = (policy_arguments(predecessor.config) or {}).get("key", "")
    if key.startswith(given):
        return key
    return given + secrets.token_hex(8)


def _room(settings: Settings, checkpoint: Checkpoint, gpus: int, replicas: Sequence[RunningReplica]) -> int:
    """How many replicas fit once the old ones have gone. 0 unless one fits while they all still run."""
    if gpus:
        if not replicas_that_fit(ray_internals.free_gpus_by_node(), gpus):
            return 0
        return replicas_that_fit(_reclaimable(replicas), gpus)
    footprint = checkpoint.footprint().under(settings)
    needed = _HOST_MEMORY_FACTOR * footprint.weight_bytes(settings.quantization, settings.dtype)
    if psutil.virtual_memory().available < needed * max(len(replicas), 1):
        return 0
    return MOST_REPLICAS


def _reclaimable(replicas: Sequence[RunningReplica]) -> dict[str, float]:
    """Each node's GPUs that are free, or that an old replica holds."""
    gpus = ray_internals.free_gpus_by_node()
    for replica in replicas:
        gpus[replica.node_id] = gpus.get(replica.node_id, 0) + replica.report["reserved_gpus"]
    return gpus
