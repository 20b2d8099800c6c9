"""One HTTP request's state, from its headers to its line in the log."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from serve_app.api.auth.keys import Identity
from serve_app.api.service import Service
from serve_app.api.shared.caller_fields import CallerFields
from serve_app.checkpoints.adapter_set import AdapterVersion
from serve_app.conversation import Caller, Conversation, Options, new_id
from serve_app.errors import ClientDisconnected, InvalidOutput, Overloaded, RequestError
from serve_app.events import Event, GenerationStats, Started
from serve_app.generation.model_names import split_model_name
from serve_app.jobs import Decoding

T = TypeVar("T")
_SESSION_HEADERS = ("x-claude-code-session-id", "x-session-affinity", "x-session-id", "session-id", "session_id")
_SUFFIX_LENGTH = 12
_MAX_HEADER_LENGTH = 500


@dataclass
class RequestContext:
    service: Service
    request: Request
    id: str
    protocol: str
    identity: Identity = field(default_factory=Identity)
    # `id` may come from the client, and so need not be unique. With this after it, it is.
    suffix: str = field(default_factory=lambda: new_id("")[:_SUFFIX_LENGTH])
    requested_model: str | None = None  # None until it asks for the model
    adapter: AdapterVersion | None = None
    reply_id: str | None = None
    failure: RequestError | None = None
    status: int | None = None
    outcome: str = "disconnected"  # until the whole response has been sent
    headers: dict[str, str] = field(default_factory=dict)  # for the response
    choice_stats: list[GenerationStats] = field(default_factory=list)
    choices_per_prompt: int | None = None
    started: float = field(default_factory=time.monotonic)
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)

    async def admit(self, request: CallerFields) -> Caller:
        """For a request that will use the model. Until it ends, it counts for its key and holds its adapter."""
        names = self.service.generator.planner.model_names
        self.requested_model = request.model
        self.adapter = names.adapter_for(request.model)
        if self.adapter:
            self.resources.enter_context(names.using(self.adapter))
        await self.resources.enter_async_context(self.service.limits.place_for(self.identity))
        return Caller(
            owner=self.identity.owner,
            session=self._session_header() or request.prompt_cache_key,
            request_id=f"{self.id}/{self.suffix}",
            user=request.end_user,
            priority=request.effective_priority,
            adapter=self.adapter.key if self.adapter else None,
        )

    def model_name(self, decoding: Decoding | None = None) -> str:
        """The name in the reply, which shows whether an adapter and a suffix took effect."""
        name = self.adapter.name if self.adapter else self.service.model_name
        _, suffix = split_model_name(self.requested_model or "")
        _, own_suffix = split_model_name(name)
        took_effect = suffix and decoding in (suffix, None)
        if took_effect and not own_suffix:
            return f"{name}:{suffix}"
        return name

    @property
    def stats(self) -> GenerationStats:
        """Of all its choices together."""
        return GenerationStats.of_choices(self.choice_stats, self.choices_per_prompt)

    def _session_header(self) -> str | None:
        for header in _SESSION_HEADERS:
            if session := self.request.headers.get(header):
                return session
        return None

    def fail(self, error: RequestError) -> None:
        self.failure = error
        self.outcome = _outcome_of(error)

    def new_stats(self) -> GenerationStats:
        self.choice_stats.append(GenerationStats())
        return self.choice_stats[-1]

    async def keep(self, stream: AsyncGenerator[T, None]) -> AsyncIterator[T]:
        """The stream is closed when the request ends, however it ends."""
        return await self.resources.enter_async_context(aclosing(stream))

    async def reply(
        self, conversation: Conversation, options: Options, caller: Caller
    ) -> tuple[Started, AsyncIterator[Event]]:
        """Waits for admission, so that a refusal still gets its own status."""
        generator = self.service.generator
        stream = await generator.reply(conversation, options, caller, self.new_stats())
        events = await self.keep(stream)
        started = await anext(events)
        assert isinstance(started, Started)
        return started, events

    def name_omitted_tools(self, kinds: list[str]) -> None:
        if kinds:
            names = ", ".join(dict.fromkeys(kinds))[:_MAX_HEADER_LENGTH]
            self.headers["x-easel-omitted-tools"] = names.encode("unicode_escape").decode()


def _outcome_of(error: RequestError) -> str:
    if isinstance(error, ClientDisconnected):
        return "disconnected"
    if isinstance(error, Overloaded):
        return "overloaded"
    if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR or isinstance(error, InvalidOutput):
        return "failed"
    return "refused"


async def _current(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    context.request = request  # Unlike the middleware's request object, this one can read the body.
    return context


CurrentContext = Annotated[RequestContext, Depends(_current)]
