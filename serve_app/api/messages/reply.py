"""Events as a Messages stream, and the stream collected into a whole message."""

import json
from collections.abc import AsyncIterator, Iterator

from serve_app.api.shared import opaque
from serve_app.conversation import JsonObject, new_id
from serve_app.events import (
    Called,
    Closed,
    Delta,
    Event,
    Finished,
    GenerationStats,
    Opened,
    Searched,
    Searching,
    Started,
    Waiting,
)
from serve_app.generation.search import SEARCH_TOOL

_STOP_REASONS = {
    "end": "end_turn",
    "calls": "tool_use",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
    "paused": "pause_turn",
}


class StreamWriter:
    def __init__(self, model: str, show_thinking: bool) -> None:
        self.id = new_id("msg_")
        self._model = model
        self._show_thinking = show_thinking
        self._index = -1
        self._search_id = ""

    async def stream(self, started: Started, events: AsyncIterator[Event]) -> AsyncIterator[JsonObject]:
        message: JsonObject = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(GenerationStats(started.prompt_tokens)),
        }
        yield {"type": "message_start", "message": message}
        yield {"type": "ping"}
        async for event in events:
            for payload in self._write(event):
                yield payload

    def _write(self, event: Event) -> Iterator[JsonObject]:
        match event:
            case Opened(kind="text"):
                yield self._start(type="text", text="")
            case Opened():
                yield self._start(type="thinking", thinking="", signature="")
            case Delta(kind="text"):
                yield self._delta(type="text_delta", text=event.text)
            case Delta() if self._show_thinking:
                yield self._delta(type="thinking_delta", thinking=event.text)
            case Delta() | Waiting():
                yield {"type": "ping"}
            case Closed(kind="thought"):
                yield self._delta(type="signature_delta", signature=self._signature(event.text))
                yield self._stop()
            case Closed():
                yield self._stop()
            case Called(call=call):
                yield from self._use("tool_use", new_id("toolu_"), call.name, call.json)
            case Searching():
                self._search_id = new_id("srvtoolu_")
                arguments = json.dumps({"query": event.query})
                yield from self._use("server_tool_use", self._search_id, SEARCH_TOOL.name, arguments)
            case Searched():
                yield self._start(type="web_search_tool_result", tool_use_id=self._search_id, content=_found(event))
                yield self._stop()
            case Finished(stats=stats):
                delta = {"stop_reason": _STOP_REASONS[event.reason], "stop_sequence": event.stop_string}
                yield {"type": "message_delta", "delta": delta, "usage": _usage(stats), "timings": stats.timings}
                yield {"type": "message_stop"}

    def _signature(self, thought: str) -> str:
        """A thought that the client is not shown travels in the signature, which the client sends back."""
        if self._show_thinking:
            return opaque.pack("")
        return opaque.pack(thought)

    def _use(self, kind: str, id: str, name: str, arguments: str) -> Iterator[JsonObject]:
        yield self._start(type=kind, id=id, name=name, input={})
        yield self._delta(type="input_json_delta", partial_json=arguments)
        yield self._stop()

    def _start(self, **block: object) -> JsonObject:
        self._index += 1
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, **delta: object) -> JsonObject:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> JsonObject:
        return {"type": "content_block_stop", "index": self._index}


async def collect(stream: AsyncIterator[JsonObject]) -> JsonObject:
    message: JsonObject = {}
    async for payload in stream:
        match payload:
            case {"type": "message_start"}:
                message = payload["message"]
            case {"type": "content_block_start"}:
                message["content"].append(payload["content_block"])
            case {"delta": {"type": "input_json_delta", "partial_json": arguments}}:
                message["content"][-1]["input"] = json.loads(arguments)
            case {"type": "content_block_delta", "delta": delta}:
                field = delta["type"].removesuffix("_delta")
                message["content"][-1][field] += delta[field]
            case {"type": "message_delta"}:
                message |= payload["delta"] | {"usage": payload["usage"], "timings": payload["timings"]}
    return message


def _found(searched: Searched) -> object:
    if searched.error:
        return {"type": "web_search_tool_result_error", "error_code": searched.error}
    return [
        {
            "type": "web_search_result",
            "url": each.url,
            "title": each.title,
            "encrypted_content": opaque.pack(each.snippet),
        }
        for each in searched.sources
    ]


def _usage(stats: GenerationStats) -> JsonObject:
    usage: JsonObject = {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.completion_tokens,
    }
    if stats.searches:
        usage["server_tool_use"] = {"web_search_requests": stats.searches, "web_fetch_requests": 0}
    return usage
