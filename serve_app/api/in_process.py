"""Call the ASGI application without a socket, so that `LLM` and Ray's handles take the server's own path."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette.types import ASGIApp, Message, Scope

from serve_app.api.auth.keys import Identity
from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest, RequestError
from serve_app.events import GenerationStats

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


@dataclass(frozen=True)
class Answer:
    status: int
    request_id: str
    body: JsonObject
    failure_code: str | None  # Not every protocol's envelope has it.
    started: float  # on the monotonic clock
    choices: list[GenerationStats]


class InProcessClient:
    """Its caller is inside the process or the cluster already, and so needs no key. Cancelling stops the work."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def ask(self, path: str, body: JsonObject) -> Answer:
        """A failure is an answer too, in the protocol's envelope."""
        return await self._answer(_scope(path), body)

    async def reply(self, path: str, body: JsonObject) -> JsonObject:
        """Raises the RequestError of a request that fails."""
        scope = _scope(path)
        answer = await self._answer(scope, body)
        if answer.status != HTTPStatus.OK:
            raise scope["context"].failure
        return answer.body

    async def stream(self, path: str, body: JsonObject) -> AsyncGenerator[JsonObject, None]:
        """The stream's events. A failure, before or after the first, raises its RequestError."""
        scope = _scope(path)
        pieces = asyncio.Queue[bytes | None]()

        def take(message: Message) -> None:
            if scope["context"].failure is None:
                pieces.put_nowait(message.get("body", b""))

        work = asyncio.create_task(self._post(scope, body, True, take))
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        unended = bytearray()  # A long event comes in several pieces.
        try:
            while (piece := await pieces.get()) is not None:
                unended += piece
                if unended.endswith(b"\n"):
                    for event in _events_in(unended):
                        yield event
                    unended.clear()
            await work
        finally:
            work.cancel()
        failure: RequestError | None = scope["context"].failure
        if failure:
            raise failure

    async def _answer(self, scope: Scope, body: JsonObject) -> Answer:
        messages: list[Message] = []
        await self._post(scope, body, False, messages.append)
        start, *parts = messages
        content = b"".join(part["body"] for part in parts)
        parsed = await asyncio.to_thread(json.loads, content)
        context = scope["context"]
        code = context.failure.code if context.failure else None
        return Answer(start["status"], context.id, parsed, code, context.started, context.choice_stats)

    async def _post(self, scope: Scope, body: JsonObject, streams: bool, take: Callable[[Message], None]) -> None:
        unread = [{"type": "http.request", "body": await asyncio.to_thread(_encoded, body, streams)}]

        async def receive() -> Message:
            if unread:
                return unread.pop()
            return await asyncio.Future()  # This client never disconnects.

        async def send(message: Message) -> None:
            take(message)

        await self._app(scope, receive, send)


def _scope(path: str) -> Scope:
    return {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": [], "identity": Identity()}


def _encoded(body: Any, streams: bool) -> bytes:
    if not isinstance(body, dict):
        raise InvalidRequest(f"The body must be a dictionary, not a {type(body).__name__}.")
    try:
        return json.dumps(body | {"stream": streams}).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body cannot be written as JSON: {error}.") from None


def _events_in(frames: bytearray) -> list[JsonObject]:
    payloads = (line.removeprefix(b"data: ") for line in frames.split(b"\n"))
    return [json.loads(payload) for payload in payloads if payload.startswith(b"{")]
