"""The model's replicas as an ingress sees them, and the checkpoint that it should therefore write prompts for.

Serve replaces ingress and model replicas independently, and a model's may take minutes to load or never start. So an
ingress follows the replicas: it keeps a service for each checkpoint that runs or is about to.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from deployments.model_version import ModelVersion
from deployments.replica_reports import running_reports
from deployments.scaling import limits_of
from serve_app.api.service import Engines, Health, Service
from serve_app.errors import CheckpointReplaced, StartupError, Unavailable

logger = logging.getLogger(__name__)

POLL_S = 0.5
_ROUTER_WAIT_S = 10
_ROUTER_POLL_S = 0.05


class Fleet:
    def __init__(self, controller: Any, own: ModelVersion, new_service: Callable[[ModelVersion], Service]) -> None:
        self._controller = controller
        self._new_service = new_service
        own = own.as_read_here()
        self._own = own.fingerprint
        self._target = own.fingerprint
        self._services = {own.fingerprint: new_service(own)}
        self._unreadable: set[str] = set()
        self._is_asleep = False
        self._has_failed = False
        self._latest: dict[str, Any] = {}

    @property
    def own_service(self) -> Service:
        return self._services[self._own]

    def has(self, fingerprint: str) -> bool:
        return fingerprint in self._services

    def current_service(self) -> Service:
        return self._services[self._chosen()]

    async def health(self) -> Health:
        """A probe through the model's handle would count as load, and wake it."""
        if self._running():
            return "ok"
        if self._is_asleep:
            return "idle"
        return "unavailable"

    async def engines(self) -> Engines:
        by_replica = {name: _described(report) for name, report in running_reports().items()}
        return Engines(by_replica, self._latest_now())

    def check_worth_waiting(self, fingerprint: str) -> None:
        """For a job that no replica has taken yet."""
        if fingerprint in self._running():
            return
        if fingerprint != self._chosen():
            raise CheckpointReplaced
        if self._has_failed:
            raise Unavailable("The model could not be started. The server's log says why.")

    async def catch_up(self) -> None:
        """Before the first request. The router hears of the running replicas a moment after it has started."""
        with suppress(TimeoutError, RayError):
            async with asyncio.timeout(_ROUTER_WAIT_S):
                while not running_reports() and await asyncio.to_thread(self._controller.running_replicas):  # noqa: ASYNC110
                    await asyncio.sleep(_ROUTER_POLL_S)
        await self.refresh()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            try:
                await self.refresh()
            except Exception as error:
                if "cannot schedule new futures" in str(error):  # This replica is exiting, and has no threads left.
                    return
                logger.exception("The model's replicas could not be looked up")

    async def refresh(self) -> None:
        versions = [report["version"] for report in running_reports().values() if "version" in report]
        try:
            versions += await asyncio.to_thread(self._ask_controller)
        except RayError:  # Replicas go on serving while the controller restarts, so its silence changes nothing.
            return
        wanted = {version.fingerprint: version for version in map(ModelVersion.from_json, versions)}
        for fingerprint in wanted.keys() - self._services.keys() - self._unreadable:
            if service := await asyncio.to_thread(self._load, wanted[fingerprint]):
                self._services[fingerprint] = service
        self._services = {name: each for name, each in self._services.items() if name in (self._own, *wanted)}
        self._unreadable &= wanted.keys()
        self._latest_now()

    def _running(self) -> Counter[str]:
        """How many replicas run each checkpoint that has a service."""
        fingerprints = (report.get("fingerprint", "") for report in running_reports().values())
        return Counter(each for each in fingerprints if each in self._services)

    def _chosen(self) -> str:
        """The checkpoint with the most replicas, so that a roll-out never has less than half of them in use."""
        running = self._running()
        if running:
            return max(running, key=lambda each: (running[each], each == self._target))
        if self._target in self._services:
            return self._target
        return self._own

    def _ask_controller(self) -> list[Any]:
        """Returns the version that new replicas will have, if it is known."""
        config = self._controller.config()
        status = self._controller.status()
        if not (config and status):
            return []
        self._has_failed = status.status == "DEPLOY_FAILED" or status.status_trigger == "REPLICA_STARTUP_FAILED"
        is_settled = status.status in ("HEALTHY", "DOWNSCALING")
        self._is_asleep = is_settled and self._may_have_none(config)
        target = (config.user_config or {}).get("version")
        if not target:
            return []
        self._target = ModelVersion.from_json(target).fingerprint
        return [target]

    def _may_have_none(self, config: Any) -> bool:
        return not limits_of(config).least or self._controller.has_external_scaler()

    def _load(self, version: ModelVersion) -> Service | None:
        try:
            if version.as_read_here() == version:
                return self._new_service(version)
            cause = "its files are not the same here"
        except (StartupError, OSError) as error:
            cause = str(error)
        logger.warning("This ingress cannot use replicas of %s: %s.", version.checkpoint.name, cause)
        self._unreadable.add(version.fingerprint)
        return None

    def _latest_now(self) -> dict[str, Any]:
        chosen = self._chosen()
        reports = (_described(each) for each in running_reports().values() if each.get("fingerprint") == chosen)
        self._latest = next(reports, self._latest)
        return self._latest


def _described(report: dict[str, Any]) -> dict[str, Any]:
    """Its version has paths in it, and what it holds has the cards' serial identities."""
    return {name: value for name, value in report.items() if name not in ("version", "code_version", "holdings")}
