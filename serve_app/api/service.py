"""What the routes are given to work with."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from serve_app.api.http.drain import Drain
from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.conversation import JsonObject
from serve_app.generation.generator import Generator
from serve_app.generation.model_names import served_name, split_model_name
from serve_app.jobs import Decoding
from serve_app.settings.schema import Settings
from serve_app.store.entries import ResponseStore

Health = Literal["ok", "idle", "unavailable", "draining"]


@dataclass(frozen=True)
class Engines:
    """The model replicas' own descriptions of themselves."""

    running: dict[str, JsonObject] = field(default_factory=dict)  # by replica
    latest: JsonObject = field(default_factory=dict)  # of one that runs, or else of the last that did


@dataclass(frozen=True)
class Service:
    settings: Settings
    checkpoint: Checkpoint
    generator: Generator
    store: ResponseStore
    health: Callable[[], Awaitable[Health]]
    engines: Callable[[], Awaitable[Engines]]
    metrics: Callable[[], Awaitable[bytes]]  # in Prometheus's text format
    drain: Drain = field(default_factory=Drain)
    started_at: int = field(default_factory=lambda: int(time.time()))

    @property
    def is_demo(self) -> bool:
        return self.checkpoint.model == DEMO_MODEL

    @property
    def model_name(self) -> str:
        return served_name(self.settings, self.checkpoint)

    def name_for(self, model: str, decoding: Decoding | None) -> str:
        """The name in the reply to a request for `model`, which shows whether an adapter and a suffix took effect."""
        name = self.generator.planner.model_names.adapter_for(model) or self.model_name
        _, suffix = split_model_name(model)
        _, own_suffix = split_model_name(name)
        took_effect = suffix and decoding in (suffix, None)
        if took_effect and not own_suffix:
            return f"{name}:{suffix}"
        return name
