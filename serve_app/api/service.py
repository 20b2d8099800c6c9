"""What the routes are given to work with."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from serve_app.api.auth.keys import Identity
from serve_app.api.auth.request_limits import RequestLimits
from serve_app.api.http.drain import Drain
from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.conversation import JsonObject
from serve_app.generation.generator import Generator
from serve_app.generation.model_names import served_name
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
    metrics: Callable[[Identity], Awaitable[bytes]]  # in Prometheus's text format, as that caller may see them
    drain: Drain = field(default_factory=Drain)
    limits: RequestLimits = field(default_factory=RequestLimits)
    started_at: int = field(default_factory=lambda: int(time.time()))

    @property
    def is_demo(self) -> bool:
        return self.checkpoint.model == DEMO_MODEL

    @property
    def model_name(self) -> str:
        return served_name(self.settings, self.checkpoint)
