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
_UNLOGGED = ("/metrics", "/render_markdown")  # unless they fail. Clients ask for these over and over.
# By the first word of a route, after any /v1.
_PROTOCOLS = {
    "chat": "chat",
    "messages": "messages",
    "responses": "responses",
    "systemone": "decisions",
    "completions": "completions",
    "fim": "completions",
    "infill": "completions",
}
_PLAIN_ID = re.compile(r"[\w.-]{1,128}", re.ASCII)


class RequestMiddleware:
    def __init__(self, app: ASGIApp, current: Callable[[], Service], keys: Keys, observe: Observer) -> None:
        self._app = app
        self._current = current
        self._keys = keys
        self._observe = observe
        self._large_requests = LargeRequestPool()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_probe(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await _refuse_websocket(scope, receive, send)
        else:
            await self._handle(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _route(scope):  # The path is the route prefix alone.
            scope["path"] += "/"
        context = self._new_context(scope)
        scope["context"] = context
        try:
            async with context.resources:
                await self._serve(context, scope, receive, _watching(send, context))
        finally:
            if _route(scope) not in _UNLOGGED or context.failure:
                self._observe(context)
                log_request(context)

    def _new_context(self, scope: Scope) -> RequestContext:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else new_id("req_")
        headers = {"request-id": request_id}
        if not given:  # Ray's proxy gives every request this header, and sends it back itself.
            headers["x-request-id"] = request_id
        return RequestContext(self._current(), Request(scope), request_id, _protocol(scope), headers=headers)

    async def _serve(self, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if _route(scope) == "/":
                context.headers["vary"] = "accept"
                if playground.is_wanted_by(context.request):
                    scope["path"] += "playground"
            if "identity" in scope:  # Only a caller inside the process can put it there.
                context.identity = scope["identity"]
            elif _needs_a_key(scope):
                context.identity = self._keys.identify(context.request.headers)
            admitting = context.service.drain.admitting() if scope["method"] == "POST" else nullcontext()
            with admitting, self._large_requests.serving(context.identity.owner):
                await self._run(context, scope, receive, send)
        except Exception as error:
            failure = as_request_error(error, context.id)
            context.fail(failure)
            if context.status is None:
                response = error_response(failure, _error_protocol(context), context.id)
                await response(scope, receive, send)

    async def _run(self, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        """A request starts again on the new checkpoint if a roll-out replaces its own before anything is sent."""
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


def _is_probe(scope: Scope) -> bool:
    return scope.get("method") == "GET" and _route(scope) in _PROBES


def _needs_a_key(scope: Scope) -> bool:
    route = _route(scope)
    is_playground = route == "/playground" or route.startswith("/playground/")
    return route not in _PROBES and not is_playground


def _protocol(scope: Scope) -> str:
    route = _route(scope).removeprefix("/v1").strip("/")
    first_word = route.partition("/")[0]
    return _PROTOCOLS.get(first_word, "other")


def _error_protocol(context: RequestContext) -> str:
    """On a route of no protocol, such as /v1/models, Anthropic's SDK still expects its own envelope."""
    if context.protocol == "other" and "anthropic-version" in context.request.headers:
        return "messages"
    return context.protocol


def _watching(send: Send, context: RequestContext) -> Send:
    """Wraps `send`, to add the context's headers to the response and to note its status and its end."""

    async def watch(message: Message) -> None:
        if message["type"] == "http.response.start":
            context.status = message["status"]
            MutableHeaders(scope=message).update(context.headers)
        await send(message)
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last and context.failure is None:
            context.outcome = "ok"

    return watch


async def _refuse_websocket(scope: Scope, receive: Receive, send: Send) -> None:
    """426 makes Codex fall back to HTTP at once."""
    await receive()
    response = error_response(UpgradeRequired(), "responses", request_id="")
    await response(scope, receive, send)
