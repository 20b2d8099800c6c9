"""Ray cancels the work of a request whose client has left. The errors that this causes are not failures."""

import asyncio
from typing import Any

from ray.exceptions import TaskCancelledError
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class DisconnectMiddleware:
    """Ray's `receive` is a call to its proxy, which may be cancelled before the request itself is."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_or_disconnect() -> Message:
            try:
                return await receive()
            except TaskCancelledError:
                return {"type": "http.disconnect"}

        if scope["type"] == "http":
            await self._app(scope, receive_or_disconnect, send)
        else:
            await self._app(scope, receive, send)


def abandon(reading: asyncio.Future[Any]) -> None:
    """Ray ends a cancelled read with an error of its own, which asyncio would log if nobody looked at it."""
    reading.add_done_callback(lambda done: done.cancelled() or done.exception())
    reading.cancel()
