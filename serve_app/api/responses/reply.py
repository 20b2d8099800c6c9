"""A response's life as a stream. Every event is numbered here, and a whole response is the last event's."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import count

from serve_app.api.responses import schema
from serve_app.api.responses.items import ItemWriter
from serve_app.api.responses.tools import Toolbox
from serve_app.conversation import JsonObject, new_id
from serve_app.errors import InvalidRequest, Overloaded, RequestError
from serve_app.events import Event, Finished, GenerationStats, Waiting

_ECHOED_AS_SENT = {
    "instructions",
    "previous_response_id",
    "parallel_tool_calls",
    "truncation",
    "temperature",
    "top_p",
    "max_output_tokens",
    "max_tool_calls",
    "top_logprobs",
    "store",
    "background",
    "metadata",
    "reasoning",
    "prompt_cache_key",
    "safety_identifier",
    "user",
    "presence_penalty",
    "frequency_penalty",
}


class StreamWriter:
    def __init__(self, request: schema.ResponsesRequest, toolbox: Toolbox, model: str) -> None:
        encrypted = "reasoning.encrypted_content" in request.include or not request.store
        self._items = ItemWriter(toolbox.origins, request.reasoning.wants_summary, encrypted)
        self._only_warms = request.prompt_cache_options.prewarm
        self._numbers = count()
        self.id = new_id("resp_")
        self._response = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_echo(request, toolbox),
        }

    async def stream(
        self, events: AsyncIterator[Event], save: Callable[[JsonObject], Awaitable[None]]
    ) -> AsyncIterator[JsonObject]:
        yield self._lifecycle("created", self._snapshot("in_progress"))
        yield self._lifecycle("in_progress", self._snapshot("in_progress"))
        async for event in events:
            if isinstance(event, Finished):
                response = self._finished(event)
                await save(response)  # It is saved first, since the client may refer to it at once.
                yield self._lifecycle(response["status"], response)
            elif isinstance(event, Waiting):  # Only a known event resets Codex's idle timer.
                yield self._lifecycle("in_progress", self._snapshot("in_progress"))
            else:
                for payload in self._items.write(event):
                    yield payload | {"sequence_number": next(self._numbers)}

    def fail(self, error: RequestError) -> list[JsonObject]:
        problem = {"code": _error_code(error), "message": error.message}
        return [self._lifecycle("failed", self._snapshot("failed") | {"error": problem})]

    def _finished(self, finished: Finished) -> JsonObject:
        costs = {"usage": _usage(finished.stats), "timings": finished.stats.timings}
        if finished.cut and not self._only_warms:
            return self._snapshot("incomplete") | costs | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._snapshot("completed") | costs | {"completed_at": int(time.time())}

    def _snapshot(self, status: str) -> JsonObject:
        return self._response | {"status": status, "output": list(self._items.output)}

    def _lifecycle(self, kind: str, response: JsonObject) -> JsonObject:
        return {"type": f"response.{kind}", "response": response, "sequence_number": next(self._numbers)}


def _error_code(error: RequestError) -> str:
    if isinstance(error, InvalidRequest):
        return "invalid_prompt"
    if isinstance(error, Overloaded):
        return "rate_limit_exceeded"
    return "server_error"


def _echo(request: schema.ResponsesRequest, toolbox: Toolbox) -> JsonObject:
    """The request's fields as a response repeats them. Strict clients want every one, with explicit nulls."""
    echo = request.model_dump(include=_ECHOED_AS_SENT)
    if not request.reasoning.wants_summary:
        echo["reasoning"]["summary"] = None
    omitted = set(toolbox.omitted)
    return echo | {
        "tools": [_tool(tool) for tool in request.tools if tool.type not in omitted],
        "tool_choice": _tool_choice(request.tool_choice),
        "text": {"format": _text_format(request.text.format)},
        "service_tier": "flex" if request.is_flex else "default",
    }


def _tool_choice(choice: str | schema.Chosen) -> str | JsonObject:
    if isinstance(choice, str):
        return choice
    return choice.model_dump(exclude_unset=True)


def _text_format(form: schema.TextFormat) -> JsonObject:
    if form.type == "json_schema":
        return form.model_dump()
    return {"type": form.type}


def _tool(tool: schema.ResponsesTool) -> JsonObject:
    defaults: dict[str, JsonObject] = {
        "function": {"description": None, "parameters": None, "strict": False},
        "namespace": {"description": "", "tools": []},
    }
    return defaults.get(tool.type, {}) | tool.model_dump(exclude_unset=True)


def _usage(stats: GenerationStats) -> JsonObject:
    return {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
    }
