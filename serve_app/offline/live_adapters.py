"""Change the adapters of an engine in this process. It all runs on the application's event loop."""

import asyncio
import logging
from collections.abc import Callable, Collection

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.adapter_set import AdapterVersion, require_changeable
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.generation.model_names import ModelNames

logger = logging.getLogger(__name__)

Install = Callable[[str, Adapter, Collection[str]], str | None]  # as `Engine.load_adapter`
_POLL_S = 0.05


class LiveAdapters:
    def __init__(self, checkpoint: Checkpoint, max_adapters: int, names: ModelNames, install: Install) -> None:
        self._checkpoint = checkpoint
        self._max_adapters = max_adapters
        self._names = names
        self._install = install
        self._changing = asyncio.Lock()

    @property
    def serving(self) -> list[AdapterVersion]:
        return list(self._names.adapters.serving)

    async def load(self, name: str, source: str) -> None:
        names = self._names
        names.check_new_adapter(name)
        async with self._changing:
            names.adapters.require_room(name, self._max_adapters)
            adapter = await asyncio.to_thread(self._checkpoint.checked_adapter, name, source)
            version = AdapterVersion.of(adapter, await asyncio.to_thread(adapter.digest))
            while not names.adapters.keeping(names.keys_in_use).has_slot_for(version, self._max_adapters):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
            kept = names.adapters.keeping(names.keys_in_use)
            if warning := await asyncio.to_thread(self._install, version.key, adapter, kept.held):
                logger.warning("%s", warning)
            names.adapters = kept.serving_with(version)

    async def unload(self, name: str) -> None:
        require_changeable(self._max_adapters)
        async with self._changing:
            self._names.adapters = self._names.adapters.without(name)
