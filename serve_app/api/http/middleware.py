"""What happens around every request: its id, its key, its errors' envelope, its clean-up and its line in the log."""

import re
from collections.abc import Callable
from contextlib import nullcontext

from fastapi import Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.auth.keys import Keys
from serve_app.api.http.context import RequestContext
from serve_app.api.http.failures import as_request_error, error_response
from serve_app.api.http.request_log import log_request
from serve_app.api.info import playground
from serve_app.api.service import Service
from serve_app.conversation import new_id
from serve_app.errors import CheckpointReplaced, UpgradeRequired
from serve_app.utils.thread_pool import LargeRequestPool

Observer = Callable[[RequestContext], None]
_PROBES = ("/health", "/v1/health")
_PROTOCOLS = {"chat": "chat", "messages": "messages", "responses": "responses", "systemone": "decisions"}
_PROTOCOLS |= dict.fromkeys(("completions", "fim", "infill"), "completions")
_PLAIN_ID = re.compile(r"[\w.-]{1,128}", re.ASCII)


class RequestMiddleware:
    def __init__(self, app: ASGIApp, current: Callable[[], Service], keys: Keys, observe: Observer) -> None:
        self._app = app
        self._current = current
        self._keys = keys
        self._observe = observe
        self._heavy_lane = LargeRequestPool()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (scope.get("method") == "GET" and _route(scope) in _PROBES):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await _refuse_websocket(scope, receive, send)
        else:
            if not _route(scope):  # the route prefix alone
                scope["path"] += "/"
            context = scope["context"] = self._open(scope)
            try:
                async with context.resources:
                    await self._serve(context, scope, receive, _watching(send, context))
            finally:
                if _route(scope) != "/metrics" or context.failure:
                    self._observe(context)
                    log_request(context)

    def _open(self, scope: Scope) -> RequestContext:
        # Ray's proxy makes an id for a request that brings none, and sends it back itself.
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else new_id("req_")
        protocol = _PROTOCOLS.get(_route(scope).removeprefix("/v1").strip("/").partition("/")[0], "other")
        headers = {"request-id": request_id} | ({} if given else {"x-request-id": request_id})
        return RequestContext(self._current(), Request(scope), request_id, protocol, headers=headers)

    async def _serve(self, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if _route(scope) == "/":
                context.headers["vary"] = "accept"
                scope["path"] += "playground" if playground.is_wanted_by(context.request) else ""
            if _route(scope) not in _PROBES and not f"{_route(scope)}/".startswith("/playground/"):
                context.identity = self._keys.identify(context.request.headers)
            admitting = context.service.drain.admitting() if scope["method"] == "POST" else nullcontext()
            with admitting, self._heavy_lane.serving(context.identity.owner):
                await self._run(context, scope, receive, send)
        except Exception as error:
            failure = as_request_error(error, context.id)
            context.fail(failure)
            if context.status is None:
                anthropic = context.protocol == "other" and "anthropic-version" in context.request.headers
                protocol = "messages" if anthropic else context.protocol
                await error_response(failure, protocol, context.id)(scope, receive, send)

    async def _run(self, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        """If a roll-out takes its checkpoint away before anything has been sent, it starts again on the new one."""
        while True:
            try:
                return await self._app(scope, receive, send)
            except CheckpointReplaced:
                if context.status is not None or self._current() is context.service:
                    raise
            await context.resources.aclose()
            context.service = self._current()
            context.choice_stats = []


def _route(scope: Scope) -> str:
    """The path without Serve's `route_prefix`."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _watching(send: Send, context: RequestContext) -> Send:
    async def watch(message: Message) -> None:
        if message["type"] == "http.response.start":
            context.status = message["status"]
            MutableHeaders(scope=message).update(context.headers)
        await send(message)
        if (
            message["type"] == "http.response.body"
            and not message.get("more_body")
            and context.outcome == "disconnected"
        ):
            context.outcome = "ok"

    return watch


async def _refuse_websocket(scope: Scope, receive: Receive, send: Send) -> None:
    """426 makes Codex fall back to HTTP at once."""
    await receive()
    await error_response(UpgradeRequired(), "responses", "")(scope, receive, send)
