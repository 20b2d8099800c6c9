"""`easel scale`: change the limits on a running application's model replicas."""

import logging

import ray
from ray import serve
from ray.exceptions import RayError

from deployments.ray_internals import Controller, DeploymentConfig, clusters_here
from deployments.rollout import MODEL
from deployments.scaling import ReplicaLimits, limits_of, policy_arguments, set_limits


class ScalingError(Exception):
    pass


def rescale(least: int | None, most: int | None, name: str | None, address: str | None) -> str:
    """With neither limit it only reports. Returns what to tell the operator."""
    if least is not None and most is not None and least > most:
        raise ScalingError("--min is above --max")
    try:
        ray.init(address or only_cluster(), logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RayError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ScalingError(f"no Ray cluster can be reached. Run this on one of its nodes. {cause}") from None
    try:
        return _rescale(least, most, *_find(name))
    finally:
        ray.shutdown()


def only_cluster() -> str:
    """Left to itself, Ray would take any one of several."""
    first, *others = clusters_here() or ["auto"]
    if others:
        raise ScalingError(f"several Ray clusters run here. Choose one with --address: {', '.join([first, *others])}")
    return first


def changed(limits: ReplicaLimits, least: int | None, most: int | None) -> ReplicaLimits:
    """A limit that is not given moves only as far as it must."""
    if most is None:
        most = max(limits.most, least or 0)
    if least is None:
        least = min(limits.least, most)
    return ReplicaLimits(least, most)


def _find(name: str | None) -> tuple[str, Controller, DeploymentConfig]:
    ours = {}
    for application in serve.status().applications:
        controller = Controller.of(application, MODEL)
        if controller and (config := controller.config()):
            ours[application] = (application, controller, config)
    if not ours:
        raise ScalingError("the Ray cluster does not serve Easel")
    if name is None and len(ours) == 1:
        (name,) = ours
    if name not in ours:
        raise ScalingError(f"choose an application with --name: {', '.join(ours)}")
    return ours[name]


def _rescale(least: int | None, most: int | None, name: str, controller: Controller, config: DeploymentConfig) -> str:
    limits = changed(limits_of(config), least, most)
    if least is not None or most is not None:
        arguments = policy_arguments(config)
        if arguments is None:
            raise ScalingError(f"a `deployments:` entry sets the limits of {name}. Change them there, and deploy again")
        application = serve.status().applications[name]
        if application.status == "DEPLOY_FAILED":
            raise ScalingError(f"the last deploy of {name} failed, and Ray starts no replicas until one succeeds")
        set_limits(arguments["key"], limits)
    running = len(controller.running_replicas())
    return f"{name} may have from {limits.least} to {limits.most} model replicas. Running now: {running}."
