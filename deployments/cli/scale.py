"""`easel scale`: change the limits on a running application's model replicas."""

from ray import serve

from deployments.cli.running import CommandError, Server, running_server
from deployments.scaling import ReplicaLimits, limits_of, policy_arguments, set_limits


def rescale(least: int | None, most: int | None, name: str | None, address: str | None) -> str:
    """With neither limit it only reports. Returns what to tell the operator."""
    if least is not None and most is not None and least > most:
        raise CommandError("--min is above --max")
    with running_server(name, address) as server:
        limits = changed(limits_of(server.config), least, most)
        if least is not None or most is not None:
            _set(limits, server)
        running = f"Running now: {len(server.controller.running_replicas())}."
        if server.controller.has_external_scaler():
            return f"An external scaler sets the number of model replicas of {server.name}. {running}"
        return f"{server.name} may have from {limits.least} to {limits.most} model replicas. {running}"


def changed(limits: ReplicaLimits, least: int | None, most: int | None) -> ReplicaLimits:
    """A limit that is not given moves only as far as it must."""
    if most is None:
        most = max(limits.most, least or 0)
    if least is None:
        least = min(limits.least, most)
    return ReplicaLimits(least, most)


def _set(limits: ReplicaLimits, server: Server) -> None:
    name = server.name
    if server.controller.has_external_scaler():
        raise CommandError(f"{name} has external_scaler_enabled. Scale it through Ray's dashboard, or turn that off")
    arguments = policy_arguments(server.config)
    if arguments is None:
        raise CommandError(f"a `deployments:` entry sets the limits of {name}. Change them there, and deploy again")
    if serve.status().applications[server.controller.application].status == "DEPLOY_FAILED":
        raise CommandError(f"the last deploy of {name} failed, and Ray starts no replicas until one succeeds")
    set_limits(arguments["key"], limits)
