"""What a Ray handle to Easel offers. Only plain values and Starlette's error cross it, so a caller needs no Easel."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager

from starlette.exceptions import HTTPException

from serve_app.api.http.failures import error_headers
from serve_app.api.in_process import CHAT, COMPLETIONS, MESSAGES, RESPONSES, InProcessClient
from serve_app.conversation import JsonObject
from serve_app.errors import RequestError


class HandleMethods:
    """Each takes the route's HTTP body. Those that end in `_stream` are for `handle.options(stream=True)`."""

    _client: InProcessClient

    async def chat(self, body: JsonObject) -> JsonObject:
        return await self._reply(CHAT, body)

    async def completions(self, body: JsonObject) -> JsonObject:
        return await self._reply(COMPLETIONS, body)

    async def responses(self, body: JsonObject) -> JsonObject:
        return await self._reply(RESPONSES, body)

    async def messages(self, body: JsonObject) -> JsonObject:
        return await self._reply(MESSAGES, body)

    # Ray streams only from a method that is itself a generator.
    async def chat_stream(self, body: JsonObject) -> AsyncIterator[JsonObject]:
        async with self._events(CHAT, body) as events:
            async for event in events:
                yield event

    async def completions_stream(self, body: JsonObject) -> AsyncIterator[JsonObject]:
        async with self._events(COMPLETIONS, body) as events:
            async for event in events:
                yield event

    async def responses_stream(self, body: JsonObject) -> AsyncIterator[JsonObject]:
        async with self._events(RESPONSES, body) as events:
            async for event in events:
                yield event

    async def messages_stream(self, body: JsonObject) -> AsyncIterator[JsonObject]:
        async with self._events(MESSAGES, body) as events:
            async for event in events:
                yield event

    async def _reply(self, path: str, body: JsonObject) -> JsonObject:
        with _as_http_errors():
            return await self._client.reply(path, body)

    @asynccontextmanager
    async def _events(self, path: str, body: JsonObject) -> AsyncIterator[AsyncIterator[JsonObject]]:
        with _as_http_errors():
            async with aclosing(self._client.stream(path, body)) as events:
                yield events


@contextmanager
def _as_http_errors() -> Iterator[None]:
    """A FastAPI route that lets one through answers with its status and its message."""
    try:
        yield
    except RequestError as error:
        failure = HTTPException(error.status, error.message, error_headers(error))
        failure.code = error.code  # type: ignore[attr-defined]
        raise failure from None
