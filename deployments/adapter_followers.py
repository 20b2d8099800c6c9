"""Keep a model replica's adapters, and an ingress's names for them, as the board has them."""

import asyncio
import logging
import threading
import time
from typing import TYPE_CHECKING

from ray.exceptions import RayError

from deployments import adapter_files
from deployments.adapter_board import POLL_S, AdapterBoard, Notice, Receipt
from serve_app.checkpoints.adapter_set import AdapterVersion
from serve_app.errors import StartupError, describe
from serve_app.generation.model_names import ModelNames

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

logger = logging.getLogger(__name__)


class EngineFollower:
    def __init__(self, board: AdapterBoard, replica: str, engine: "Engine") -> None:
        """Returns once the engine has what the other replicas have."""
        self._board = board
        self._replica = replica
        self._engine = engine
        self._lock = threading.Lock()
        self._revision = -1
        self.catch_up()
        threading.Thread(target=self._follow, name="adapters", daemon=True).start()

    def catch_up(self, retries: bool = False) -> None:
        """With `retries` it also tries again to load any that have failed."""
        with self._lock:
            notice = self._board.read()
            if notice.revision == self._revision and not retries:
                return
            receipt = Receipt(notice.revision)
            for key, version in notice.adapters.held.items():
                if not self._engine.has_adapter(key):
                    self._load(version, notice, receipt)
            self._board.acknowledge(self._replica, receipt)
            self._revision = notice.revision

    def _follow(self) -> None:
        while not self._engine.stopped:
            time.sleep(POLL_S)
            try:
                self.catch_up()
            except RayError as error:
                logger.warning("The list of adapters cannot be read: %s", describe(error))

    def _load(self, version: AdapterVersion, notice: Notice, receipt: Receipt) -> None:
        """A failure must not take the base model and the other adapters down."""
        try:
            files = adapter_files.fetch(self._board.name, version)
            with adapter_files.as_adapter(files, version) as adapter:
                if warning := self._engine.load_adapter(version.key, adapter, notice.adapters.held):
                    receipt.warnings[version.key] = warning
        except Exception as error:
            problem = str(error) if isinstance(error, StartupError) else describe(error)
            logger.error("The adapter %s could not be loaded: %s.", version.key, problem)
            receipt.problems[version.key] = problem


class NamesFollower:
    def __init__(self, board: AdapterBoard, replica: str, names: ModelNames) -> None:
        """It blocks, so that no request sees the names as they were deployed."""
        self._board = board
        self._replica = replica
        self._names = names
        self._receipt: Receipt | None = None
        names.adapters = board.read().adapters

    async def catch_up(self) -> None:
        notice = await asyncio.to_thread(self._board.read)
        self._names.adapters = notice.adapters
        # From here on no request can take a version that is on standby, so this list of its users can only shrink.
        in_use = [version.key for version in notice.adapters.standby if version.key in self._names.keys_in_use]
        receipt = Receipt(notice.revision, in_use)
        if receipt != self._receipt:
            await asyncio.to_thread(self._board.acknowledge, self._replica, receipt)
            self._receipt = receipt
