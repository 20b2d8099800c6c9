"""Find the running server that `easel scale` or `easel adapters` is to change."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import ray
from ray.exceptions import RayError

from deployments.ray_internals import Controller, DeploymentConfig, clusters_here
from deployments.rollout import MODEL


class CommandError(Exception):
    pass


class Server(NamedTuple):
    name: str  # as `--name` takes it
    controller: Controller  # of its Model deployment
    config: DeploymentConfig


@contextmanager
def running_server(name: str | None, address: str | None) -> Iterator[Server]:
    try:
        ray.init(address or only_cluster(), logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RayError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CommandError(f"no Ray cluster can be reached. Run this on one of its nodes. {cause}") from None
    try:
        yield _find(name)
    finally:
        ray.shutdown()


def only_cluster() -> str:
    """Left to itself, Ray would take any one of several."""
    first, *others = clusters_here() or ["auto"]
    if others:
        raise CommandError(f"several Ray clusters run here. Choose one with --address: {', '.join([first, *others])}")
    return first


def _find(name: str | None) -> Server:
    """An application that binds several graphs has a name for each, of the form APPLICATION/DEPLOYMENT."""
    found = []
    for controller in Controller.of_every_deployment():
        config = controller.config()
        if config and _is_ours(controller, config):
            found.append((controller, config))
    if not found:
        raise CommandError("the Ray cluster does not serve Easel")
    applications = [controller.application for controller, _ in found]
    servers = []
    for controller, config in found:
        full_name = f"{controller.application}/{controller.deployment}"
        is_alone = applications.count(controller.application) == 1
        servers.append(Server(controller.application if is_alone else full_name, controller, config))
        if name in (full_name, servers[-1].name) or (name is None and len(found) == 1):
            return servers[-1]
    raise CommandError(f"choose an application with --name: {', '.join(server.name for server in servers)}")


def _is_ours(controller: Controller, config: DeploymentConfig) -> bool:
    """A `deployments:` entry may have replaced the `user_config`, and another application may have a Model too."""
    told = config.user_config
    if isinstance(told, dict) and {"version", "release"} <= told.keys():
        return True
    return controller.deployment == MODEL and any(
        "fingerprint" in each.report for each in controller.running_replicas()
    )
