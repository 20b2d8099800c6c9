"""The Model deployment: one engine for each replica."""

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import fields, replace
from typing import Any

import ray
from ray.serve.exceptions import RayServeException

from deployments.choice import may_use_cpu
from deployments.logs import FAILURE_MARK, use_serve_log
from deployments.metrics import EngineMetrics
from serve_app.blocks import Job, Update
from serve_app.checkpoint import Checkpoint
from serve_app.engine.options import EngineOptions
from serve_app.errors import RequestError, StartupError
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

# Parameters. A smaller model's threads mostly wait for each other, and for long if the ingress is using a core.
_WORTH_THREADS = 20_000_000


class Model:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, on_gpu: bool) -> None:
        # Imported here so that torch is loaded by replicas alone, not by all who build the graph.
        import torch

        from serve_app.engine.engine import Engine

        use_serve_log()
        if on_gpu and not torch.cuda.is_available() and may_use_cpu(settings, checkpoint):
            logger.warning(
                "Ray gave this replica a GPU, but torch %s sees none. It runs on the CPU.", torch.__version__
            )
            on_gpu = False
        if not on_gpu:  # Ray limits a replica that reserves no CPU to one thread.
            share = max(_node_cpus() // (settings.max_replicas or 1), 1)
            torch.set_num_threads(share if checkpoint.facts().parameters > _WORTH_THREADS else 1)
        options = EngineOptions(**{field.name: getattr(settings, field.name) for field in fields(EngineOptions)})
        options = replace(options, device="cuda" if on_gpu else "cpu")
        try:
            self._engine = Engine.of(checkpoint, options, settings.stall_timeout_s, EngineMetrics().observe)
            self._engine.prepare_grammars_and_images()
        except StartupError as error:
            raise RayServeException(f"{FAILURE_MARK}{error}") from None

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve calls this once, and passes it on to the ingress for `/server_info`."""
        return self._engine.description

    async def generate(self, job: Job) -> AsyncIterator[Update | RequestError]:
        """An expected failure is an item, which spares it Ray's wrapping and a traceback in the log."""
        try:
            async with aclosing(self._engine.generate(job)) as updates:
                async for update in updates:
                    yield update
        except RequestError as error:
            yield error

    async def check_health(self) -> None:
        self._engine.check_health()


def _node_cpus() -> int:
    here = ray.get_runtime_context().get_node_id()
    return int(next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here))
