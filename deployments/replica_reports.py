"""What each model replica said of itself when it started.

Serve's controller sends that to every router with the list of replicas, so reading it calls no replica and wakes none.
Ray builds the router itself, so this module's state is the only way from there to the ingress.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from serve_app.api.service import Engines, Health

_BROADCAST_WAIT_S = 3
_engines = Engines()


def note_reports(by_replica: dict[str, dict[str, Any]]) -> None:
    global _engines
    _engines = Engines(by_replica, next(iter(by_replica.values()), _engines.latest))


async def read_reports(health: Callable[[], Awaitable[Health]]) -> Engines:
    """A replica can be healthy a moment before the router hears of it."""
    deadline = time.monotonic() + _BROADCAST_WAIT_S
    while not _engines.running and await health() == "ok" and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return _engines
