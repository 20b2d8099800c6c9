"""Every private or unstable name of Ray's that Easel uses. Check each when raising Ray's bound in pyproject.toml.

serve_config.yaml has one more, the set-up hook's variable. This module imports nothing of Easel's, since Serve's
controller gets it by value with the scaling policy.
"""

import inspect
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve
from ray._common.utils import get_default_ray_temp_dir
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.experimental import internal_kv
from ray.serve._private.common import DeploymentID, DeploymentStatusInfo
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.context import _set_request_context
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.generated.serve_pb2 import DeploymentStatusInfo as StatusMessage

_NAMESPACE = "easel"
_TIMEOUT_S = 30


def remember(key: str, value: bytes) -> None:
    """In the cluster's own store, which outlasts Serve's controller."""
    internal_kv._internal_kv_put(key, value, overwrite=True, namespace=_NAMESPACE)


def recall(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def free_gpus_by_node() -> dict[str, float]:
    return {node: free.get("GPU", 0) for node, free in ray._private.state.available_resources_per_node().items()}


def clusters_here() -> list[str]:
    """The addresses of those with a node on this machine. If some are in this shell's Ray folder, only theirs."""
    found = set()
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet":
            flags = dict(each.split("=", 1) for each in process.info["cmdline"] or () if "=" in each)
            if address := flags.get("--gcs-address"):
                found.add((address, flags.get("--temp_dir")))
    own = {address for address, folder in found if folder == get_default_ray_temp_dir()}
    return sorted(own or {address for address, _ in found})


def owns_the_cluster() -> bool:
    return bool(ray._private.worker.global_worker.node.is_head())


def folder_on_this_node() -> Path:
    """For files that are of use as long as the cluster runs."""
    return Path(ray._private.worker.global_worker.node.get_session_dir_path(), _NAMESPACE)


def dashboard_url() -> str | None:
    address = ray._private.worker.get_dashboard_url()
    return f"http://{address}" if address else None


def needs_a_token() -> bool:
    return bool(is_token_auth_enabled())


def token_headers() -> dict[str, str]:
    return get_auth_headers_if_auth_enabled({})


def set_command_line(title: str) -> None:
    """Ray records a driver's command line as its job's entrypoint, and shows it in the dashboard."""
    ray._raylet.setproctitle(title)


def name_next_call(name: str) -> None:
    """Ray knows a call by its parent request's id, and so could not tell one choice's call from another's."""
    _set_request_context(_internal_request_id=name)


def start_deleting(application: str) -> None:
    serve.delete(application, _blocking=False)


def application_being_built() -> tuple[str, str | None]:
    """Its name and its code version. Serve gives a builder only its `args`."""
    for caller in inspect.stack(0):
        if caller.function == "build_serve_application":
            return caller.frame.f_locals["name"], caller.frame.f_locals["code_version"]
    return "default", None


class Controller:
    """`serve.status()` lists no deployments while a new config is being built, or after that has failed."""

    def __init__(self, actor: Any, application: str, deployment: str) -> None:
        self._actor = actor
        self._id = DeploymentID(deployment, application)

    @classmethod
    def of(cls, application: str, deployment: str) -> "Controller | None":
        try:
            return cls(ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE), application, deployment)
        except ValueError:  # Serve has not started.
            return None

    def config(self) -> Any:
        """The deployment's, or None. During a roll-out it is that of the new replicas."""
        return self._ask("get_deployment_config", self._id)

    def status(self) -> Any:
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

    def running_replicas(self) -> list[Any]:
        return self._ask("_all_running_replicas").get(self._id, [])

    def url(self) -> str:
        """With the application's route prefix."""
        config = self._ask("get_app_configs").get(self._id.app_name)
        return f"{self._ask('get_root_url')}{config.route_prefix or '' if config else ''}".rstrip("/")

    def _ask(self, method: str, *arguments: Any) -> Any:
        return ray.get(getattr(self._actor, method).remote(*arguments), timeout=_TIMEOUT_S)


def status_in(message: bytes | None) -> Any:
    return message and DeploymentStatusInfo.from_proto(StatusMessage.FromString(message))


class OrderingRouter(ConsistentHashRouter):
    """Ray has no public hook for the order in which calls are served."""

    async def wait_for_replica(self, call: Any, is_retry: bool) -> Any:
        """While a call waits in here, the autoscaler still counts it."""
        raise NotImplementedError

    async def probe_loads(self, replicas: list[Any], attempts: int) -> list[tuple[Any, int | None]]:
        return await self._probe_queue_lens(replicas, attempts)

    async def _choose_replica_for_request(self, pending_request: Any, *, is_retry: bool = False) -> Any:
        return await self.wait_for_replica(pending_request, is_retry)
