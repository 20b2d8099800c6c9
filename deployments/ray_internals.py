"""Every private or unstable name of Ray's that Easel uses. Check each when raising Ray's bound in pyproject.toml.

serve_config.yaml has one more, the set-up hook's variable. This module imports nothing of Easel's, since Serve's
controller gets it by value with the scaling policy.
"""

import inspect
import logging
import os
import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.experimental import internal_kv
from ray.serve._private.common import DeploymentID, DeploymentStatusInfo
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.context import _set_request_context
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.generated.serve_pb2 import DeploymentRoute
from ray.serve.generated.serve_pb2 import DeploymentStatusInfo as StatusMessage

logger = logging.getLogger(__name__)

ON_THE_HEAD = {HEAD_NODE_RESOURCE_NAME: 0.001}  # enough of the node's own resource to be placed there
_NAMESPACE = "easel"
_TIMEOUT_S = 30


class UnsupportedRay(RuntimeError):
    """For a name whose loss Python would not notice by itself."""

    def __init__(self, name: str) -> None:
        super().__init__(f"Easel needs {name}, which Ray {ray.__version__} lacks. Install a Ray that Easel supports")


class DeploymentConfig(NamedTuple):
    code_version: str | None = None  # Serve's digest of the application's config
    user_config: dict[str, Any] | None = None
    autoscaling_config: Any = None  # Ray's public AutoscalingConfig
    num_replicas: int = 1


class DeploymentStatus(NamedTuple):
    """In the words that `serve status` prints."""

    status: str
    status_trigger: str


class RunningReplica(NamedTuple):
    id: str
    node_id: str
    report: dict[str, Any]  # what its `record_replica_metadata` returned


def remember(key: str, value: bytes) -> None:
    """In the cluster's own store, which outlasts Serve's controller."""
    internal_kv._internal_kv_put(key, value, overwrite=True, namespace=_NAMESPACE)


def recall(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def free_gpus_by_node() -> dict[str, float]:
    by_node = ray._private.state.available_resources_per_node()
    return {node: free.get("GPU", 0) for node, free in by_node.items()}


def clusters_here() -> list[str]:
    """The addresses of those with a node on this machine. If some are in this shell's Ray folder, only theirs.

    Ray has no public list of them, so this reads the flags of each node's process.
    """
    own_folder = str(Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray"))
    found = set()
    own = set()
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] != "raylet" or not process.info["cmdline"]:  # One that has ended has no flags.
            continue
        flags = dict(each.split("=", 1) for each in process.info["cmdline"] if "=" in each)
        if "--gcs-address" not in flags:
            raise UnsupportedRay("the raylet's flag --gcs-address")
        found.add(flags["--gcs-address"])
        if flags.get("--temp_dir") == own_folder:
            own.add(flags["--gcs-address"])
    return sorted(own or found)


def token_headers() -> dict[str, str]:
    """Empty if the cluster asks for no token."""
    return get_auth_headers_if_auth_enabled({})


def set_command_line(title: str) -> None:
    """Ray records a driver's command line as its job's entrypoint, and shows it in the dashboard."""
    ray._raylet.setproctitle(title)


def name_next_call(name: str) -> None:
    """Ray knows a call by its parent request's id, and so could not tell one choice's call from another's."""
    _set_request_context(_internal_request_id=name)


def application_being_built() -> tuple[str, str | None]:
    """Its name and its code version. Serve gives a builder only its `args`."""
    for caller in inspect.stack(0):
        if caller.function == "build_serve_application":
            return caller.frame.f_locals["name"], caller.frame.f_locals["code_version"]
    if ray.is_initialized() and ray.get_runtime_context().get_task_id():  # Serve builds from a config in a task.
        raise UnsupportedRay("Serve's task build_serve_application")
    logger.warning("Without a config file Easel cannot learn its application's name, and takes it to be `default`.")
    return "default", None


class Controller:
    """`serve.status()` lists no deployments while a new config is being built, or after that has failed."""

    def __init__(self, actor: Any, application: str, deployment: str) -> None:
        self._actor = actor
        self.application = application
        self.deployment = deployment
        self._id = DeploymentID(deployment, application)

    @classmethod
    def of(cls, application: str, deployment: str) -> "Controller | None":
        try:
            return cls(ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE), application, deployment)
        except ValueError:  # Serve has not started.
            return None

    @classmethod
    def of_every_deployment(cls) -> list["Controller"]:
        first = cls.of("", "")
        if first is None:
            return []
        return [cls(first._actor, each.app_name, each.name) for each in first._ask("list_deployment_ids")]

    def lifetime(self) -> str:
        """Names the deployment from its first deploy until it is deleted."""
        route = DeploymentRoute.FromString(self._ask("get_deployment_info", self.deployment, self.application))
        return f"{self.application}/{self.deployment}/{route.deployment_info.start_time_ms}"

    def has_external_scaler(self) -> bool:
        return self._ask("get_external_scaler_enabled", self.application)

    def ask_about_external_scaler(self) -> Future[bool]:
        """Without waiting, for the controller's own code."""
        return self._actor.get_external_scaler_enabled.remote(self.application).future()

    def config(self) -> DeploymentConfig | None:
        """None if there is no such deployment. During a roll-out it is that of the new replicas."""
        config = self._ask("get_deployment_config", self._id)
        if config is None:
            return None
        return DeploymentConfig(config.version, config.user_config, config.autoscaling_config, config.num_replicas)

    def status(self) -> DeploymentStatus | None:
        return status_in(self._ask("get_deployment_status", self._id.name, self._id.app_name))

    def ask_for_status(self) -> Future[bytes | None]:
        """Without waiting, for the controller's own code. `status_in` reads the answer."""
        return self._actor.get_deployment_status.remote(self._id.name, self._id.app_name).future()

    def application_has_deployments(self) -> bool:
        return any(each.app_name == self._id.app_name for each in self._ask("list_deployment_ids"))

    def http_address(self) -> tuple[str, int] | None:
        """Where Serve's proxies listen, if it has any."""
        config = self._ask("get_http_config")
        if config.host is None or self._ask("get_proxy_location") == "Disabled":
            return None
        return config.host, config.port

    def running_replicas(self) -> list[RunningReplica]:
        return list(map(_running_replica, self._ask("_all_running_replicas").get(self._id, [])))

    def replicas_of_its_application(self) -> list[RunningReplica]:
        by_deployment = self._ask("_all_running_replicas")
        own = (replicas for id, replicas in by_deployment.items() if id.app_name == self.application)
        return [_running_replica(each) for replicas in own for each in replicas]

    def stopping_replicas(self) -> list[str]:
        """The ids of those of its application's other deployments. Each may still be finishing its requests."""
        application = self._ask("get_serve_instance_details")["applications"].get(self.application, {})
        others = (each for name, each in application.get("deployments", {}).items() if name != self.deployment)
        return [
            replica["replica_id"] for each in others for replica in each["replicas"] if replica["state"] == "STOPPING"
        ]

    def url(self) -> str:
        """With the application's route prefix."""
        url = self._ask("get_root_url") or ""
        config = self._ask("get_app_configs").get(self._id.app_name)
        if config and config.route_prefix:
            url += config.route_prefix
        return url.rstrip("/")

    def _ask(self, method: str, *arguments: Any) -> Any:
        return ray.get(getattr(self._actor, method).remote(*arguments), timeout=_TIMEOUT_S)


def _running_replica(info: Any) -> RunningReplica:
    return RunningReplica(info.replica_id.unique_id, info.node_id, info.replica_metadata or {})


def status_in(message: bytes | None) -> DeploymentStatus | None:
    if not message:
        return None
    info = DeploymentStatusInfo.from_proto(StatusMessage.FromString(message))
    return DeploymentStatus(info.status, info.status_trigger)


class OrderingRouter(ConsistentHashRouter):
    """Ray has no public hook for the order in which calls are served."""

    def __init_subclass__(cls) -> None:
        """If Ray stopped calling the method that this class overrides, jobs would pass the queue unnoticed."""
        super().__init_subclass__()
        if not hasattr(ConsistentHashRouter, "_choose_replica_for_request"):
            raise UnsupportedRay("RequestRouter._choose_replica_for_request")

    async def wait_for_replica(self, call: Any, is_retry: bool) -> Any:
        """While a call waits in here, the autoscaler still counts it."""
        raise NotImplementedError

    async def probe_loads(self, replicas: list[Any], attempts: int) -> list[tuple[Any, int | None]]:
        return await self._probe_queue_lens(replicas, attempts)

    async def _choose_replica_for_request(self, pending_request: Any, *, is_retry: bool = False) -> Any:
        return await self.wait_for_replica(pending_request, is_retry)
