"""The Model deployment: one engine for each replica."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from deployments.adapter_board import AdapterBoard
from deployments.adapter_followers import EngineFollower
from deployments.deployed_files import deployed_checkpoint, require_unchanged
from deployments.logs import FAILURE_MARK, use_serve_log
from deployments.metrics import EngineMetrics
from deployments.model_version import ModelVersion
from deployments.nodes import folder_on_this_node
from deployments.ray_internals import Controller
from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.options import EngineOptions
from serve_app.errors import ReplicaClosed, RequestError, StartupError
from serve_app.generation.model_names import served_name
from serve_app.jobs import Accepted, Job, Update
from serve_app.machine.device import choose_device
from serve_app.settings.schema import Settings

logger = logging.getLogger(__name__)

# Parameters. A smaller model's threads mostly wait for each other, and for long if the ingress is using a core.
_WORTH_THREADS = 20_000_000


class Model:
    def __init__(self, version: ModelVersion, settings: Settings, gpus: int) -> None:
        use_serve_log()
        self._gpus = gpus
        self._name = serve.get_replica_context().replica_tag
        self._version = version
        self._metrics = EngineMetrics(served_name(settings, version.checkpoint))
        self._adapters: EngineFollower | None = None
        try:
            checkpoint = deployed_checkpoint(version, folder_on_this_node())
            # Imported here so that torch is loaded only by replicas, and only once their files are in order.
            from serve_app.engine.engine import Engine

            options = EngineOptions.of(settings, settle_device(checkpoint, settings, gpus))
            self._engine = Engine.of(checkpoint, options, settings.stall_timeout_s, self._metrics.observe)
            require_unchanged(checkpoint, version)  # The files may have changed in the minutes that loading takes.
            self._engine.prepare_grammars_and_images()
            if settings.max_adapters:
                self._adapters = EngineFollower(_own_board(version), self._name, self._engine)
        except StartupError as error:
            raise RayServeException(f"{FAILURE_MARK}{error}") from None

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve calls this once, and passes it on to every ingress."""
        return self._engine.description | {
            "fingerprint": self._version.fingerprint,
            "version": self._version.to_json(),
            "code_version": serve.get_replica_context().code_version,
            "reserved_gpus": self._gpus,
            "holdings": {card: list(holding) for card, holding in self._engine.holdings().items()},
        }

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve requires this. The `user_config` is for the ingress, which learns from it what is being rolled out."""

    async def generate(self, job: Job) -> AsyncIterator[Update | RequestError]:
        """An expected failure is an item, which spares it Ray's wrapping and a traceback in the log."""
        try:
            if job.fingerprint != self._version.fingerprint:
                raise ReplicaClosed("This replica has another checkpoint.")
            if self._adapters and job.adapter and not self._engine.has_adapter(job.adapter):
                await asyncio.to_thread(self._adapters.catch_up, retries=True)
            async with aclosing(self._engine.generate(job)) as updates:
                async for update in updates:
                    if isinstance(update, Accepted):  # The engine does not know its replica's name.
                        update = Accepted(self._name)
                    yield update
        except RequestError as error:
            yield error

    async def check_health(self) -> None:
        self._engine.check_health()
        self._metrics.repeat_gauges()


def _own_board(version: ModelVersion) -> AdapterBoard:
    context = serve.get_replica_context()
    controller = Controller.of(context.app_name, context.deployment)
    assert controller
    return AdapterBoard(controller.lifetime(), version)


def check_adapter_would_load(checkpoint: Checkpoint, adapter: Adapter, settings: Settings) -> str | None:
    from serve_app.engine.preflight import preflight_adapter

    return preflight_adapter(checkpoint, adapter, EngineOptions.of(settings, "cpu"))


def check_replicas_can_start(checkpoint: Checkpoint, settings: Settings, gpus: int) -> None:
    from serve_app.engine.preflight import preflight

    preflight(checkpoint, EngineOptions.of(settings, "cuda" if gpus else "cpu"))


def settle_device(checkpoint: Checkpoint, settings: Settings, gpus: int) -> str:
    """For a worker that Ray has given that many GPUs. It checks them, and on a CPU it sets its threads."""
    import torch

    if not gpus:
        settings = settings.model_copy(update={"device": "cpu"})
    if choose_device(checkpoint, settings) == "cuda":
        return "cuda"
    if gpus:
        logger.warning("Ray gave this replica a GPU that it cannot use. It runs on the CPU.")
    share = max(_node_cpus() // (settings.max_replicas or 1), 1)  # Ray gives one thread to a worker with no CPU.
    if checkpoint.model_info().parameters > _WORTH_THREADS:
        torch.set_num_threads(share)
    else:
        torch.set_num_threads(1)
    return "cpu"


def _node_cpus() -> int:
    here = ray.get_runtime_context().get_node_id()
    node = next(each for each in ray.nodes() if each["NodeID"] == here)
    return int(node["Resources"].get("CPU", 1))
