"""What happens around every request: its id, its key, its errors' envelope, its clean-up and its line in the log."""

import logging
import re
import time
from collections.abc import Callable

from fastapi import Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.exchange import Exchange
from serve_app.api.failures import as_request_error, error_response
from serve_app.api.keys import Keys
from serve_app.api.service import Service
from serve_app.conversation import new_id
from serve_app.errors import InvalidOutput, RequestError, UpgradeRequired
from serve_app.events import Tally

logger = logging.getLogger(__name__)

Observer = Callable[[Exchange], None]
_PROBES = ("/health", "/v1/health")
_PROTOCOLS = {"chat": "chat", "messages": "messages", "responses": "responses", "systemone": "decisions"}
_PROTOCOLS |= dict.fromkeys(("completions", "fim", "infill"), "completions")
_PLAIN_ID = re.compile(r"[\w.-]{1,128}", re.ASCII)


class Gate:
    def __init__(self, app: ASGIApp, service: Service, observe: Observer) -> None:
        self._app, self._service, self._observe = app, service, observe
        self._keys = Keys(service.settings.api_keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (scope.get("method") == "GET" and scope["path"] in _PROBES):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await _refuse_websocket(scope, receive, send)
        else:
            exchange = scope["exchange"] = self._open(scope)
            try:
                async with exchange.resources:
                    await self._serve(exchange, scope, receive, _watching(send, exchange))
            finally:
                self._observe(exchange)
                logger.info("%s", _log_line(exchange))
                if any(tally.endings for tally in exchange.tallies):
                    logger.warning(
                        "id=%s got the shortest valid ending, with values that the model did not write", exchange.id
                    )

    def _open(self, scope: Scope) -> Exchange:
        # Ray's proxy makes an id for a request that brings none, and sends it back itself.
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else new_id("req_")
        protocol = _PROTOCOLS.get(scope["path"].removeprefix("/v1").strip("/").partition("/")[0], "other")
        headers = {"request-id": request_id} | ({} if given else {"x-request-id": request_id})
        return Exchange(self._service, Request(scope), request_id, protocol, headers=headers)

    async def _serve(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in _PROBES and not f"{scope['path']}/".startswith("/playground/"):
                exchange.owner = self._keys.owner(exchange.request.headers)
            await self._app(scope, receive, send)
        except Exception as error:
            failure = as_request_error(error, exchange.id)
            exchange.outcome = outcome_of(failure)
            if exchange.status is None:
                anthropic = exchange.protocol == "other" and "anthropic-version" in exchange.request.headers
                protocol = "messages" if anthropic else exchange.protocol
                await error_response(failure, protocol, exchange.id)(scope, receive, send)


def outcome_of(error: RequestError) -> str:
    if isinstance(error, InvalidOutput):
        return "failed"
    return "overloaded" if error.status == 429 else "refused" if error.status < 500 else "failed"


def _watching(send: Send, exchange: Exchange) -> Send:
    async def watch(message: Message) -> None:
        if message["type"] == "http.response.start":
            exchange.status = message["status"]
            MutableHeaders(scope=message).update(exchange.headers)
        await send(message)
        if (
            message["type"] == "http.response.body"
            and not message.get("more_body")
            and exchange.outcome == "disconnected"
        ):
            exchange.outcome = "ok"

    return watch


async def _refuse_websocket(scope: Scope, receive: Receive, send: Send) -> None:
    """426 makes Codex fall back to HTTP at once."""
    await receive()
    await error_response(UpgradeRequired(), "responses", "")(scope, receive, send)


def _log_line(exchange: Exchange) -> str:
    route = getattr(exchange.request.scope.get("route"), "path", "-")  # Not the path itself: that is the client's text.
    elapsed = 1000 * (time.monotonic() - exchange.started)
    ending = f"{exchange.status or '-'} {exchange.outcome} {elapsed:.0f}ms"
    line = f"id={exchange.id} {exchange.request.method} {route} {ending}"
    if exchange.tallies:
        timings = Tally.of_choices(exchange.tallies).timings
        mends = ("repairs", "endings", "retries", "resumes")
        shown = ("prompt_n", "cache_n", "predicted_n", "blocks", "steps", "queue_ms", *mends)
        line += "".join(f" {name}={timings[name]:.0f}" for name in shown if timings[name])
    return line
