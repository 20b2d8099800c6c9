"""One HTTP request's state, from its headers to its line in the log."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from serve_app.api.auth.keys import Identity
from serve_app.api.service import Service
from serve_app.conversation import Caller, Conversation, Options, new_id
from serve_app.errors import InvalidOutput, RequestError
from serve_app.events import Event, GenerationStats, Started

T = TypeVar("T")
_SESSION_HEADERS = ("x-claude-code-session-id", "x-session-affinity", "x-session-id", "session-id", "session_id")


@dataclass
class RequestContext:
    service: Service
    request: Request
    id: str
    protocol: str
    identity: Identity = field(default_factory=Identity)
    suffix: str = field(default_factory=lambda: new_id("")[:12])  # `id` may be the client's, and so need not be unique.
    reply_id: str | None = None
    failure: RequestError | None = None
    status: int | None = None
    outcome: str = "disconnected"  # until the whole response has been sent
    headers: dict[str, str] = field(default_factory=dict)  # for the response
    choice_stats: list[GenerationStats] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)

    def caller(self, prompt_cache_key: str | None = None) -> Caller:
        named = (self.request.headers.get(header) for header in _SESSION_HEADERS)
        return Caller(self.identity.owner, next(filter(None, named), prompt_cache_key), f"{self.id}/{self.suffix}")

    def fail(self, error: RequestError) -> None:
        self.failure = error
        is_refusal = error.status < 500 and not isinstance(error, InvalidOutput)
        self.outcome = "overloaded" if error.status == 429 else "refused" if is_refusal else "failed"

    def new_stats(self) -> GenerationStats:
        self.choice_stats.append(GenerationStats())
        return self.choice_stats[-1]

    async def keep(self, stream: AsyncGenerator[T, None]) -> AsyncIterator[T]:
        """The stream is closed when the request ends, however it ends."""
        return await self.resources.enter_async_context(aclosing(stream))

    async def reply(
        self, conversation: Conversation, options: Options, prompt_cache_key: str | None = None
    ) -> tuple[Started, AsyncIterator[Event]]:
        """Waits for admission, so that a refusal still gets its own status."""
        generator = self.service.generator
        caller = self.caller(prompt_cache_key)
        events = await self.keep(await generator.reply(conversation, options, caller, self.new_stats()))
        started = await anext(events)
        assert isinstance(started, Started)
        return started, events

    def name_omitted_tools(self, kinds: list[str]) -> None:
        if kinds:
            names = ", ".join(dict.fromkeys(kinds))[:500]
            self.headers["x-easel-omitted-tools"] = names.encode("unicode_escape").decode()


async def _current(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    context.request = request  # This one can read the body.
    return context


CurrentContext = Annotated[RequestContext, Depends(_current)]
