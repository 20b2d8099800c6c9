"""Events as a response's output items, and the stream events that build each one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from serve_app.api.http.encoded_json import Encoded, encoded
from serve_app.api.responses.citations import citations
from serve_app.api.responses.tools import Origin
from serve_app.api.shared import opaque
from serve_app.api.shared.logprobs import logprob_entry
from serve_app.conversation import JsonObject, ToolCall, new_id
from serve_app.events import Called, Closed, Delta, Event, Opened, Searched, Searching, WebSource


@dataclass(frozen=True)
class _ThoughtNames:
    """What a reasoning item and its events are called, which depends on whether the thought is sent as a summary."""

    field: str
    part_type: str
    part_event: str
    text_event: str


_AS_SUMMARY = _ThoughtNames("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")
_AS_CONTENT = _ThoughtNames("content", "reasoning_text", "content_part", "reasoning_text")


class ItemWriter:
    """An item in `output` is replaced and never changed in place, since earlier payloads still hold it."""

    def __init__(self, origins: Mapping[str, Origin], as_summary: bool, encrypted: bool) -> None:
        self.output: list[JsonObject] = []
        self._origins = origins
        # A client that asks for a summary listens only for that, so it gets the whole thought as one.
        self._thought_names = _AS_SUMMARY if as_summary else _AS_CONTENT
        self._encrypted = encrypted
        self._logprobs: list[Encoded] = []
        self._sources: list[WebSource] = []

    def write(self, event: Event) -> Iterator[JsonObject]:
        match event:
            case Opened(kind="text"):
                yield self._add("msg_", type="message", role="assistant", content=[])
                yield self._about("content_part.added", content_index=0, part=_text_part("", [], []))
            case Delta(kind="text"):
                logprobs = encoded(map(logprob_entry, event.logprobs))
                self._logprobs += logprobs
                yield self._about("output_text.delta", content_index=0, delta=event.text, logprobs=logprobs)
            case Closed(kind="text"):
                yield from self._close_text(event)
            case Opened() | Delta() | Closed():
                yield from self._reasoning(event)
            case Called():
                yield from self._call(event.call)
            case Searching():
                action = {"type": "search", "query": event.query, "queries": [event.query]}
                yield self._add("ws_", type="web_search_call", action=action)
                yield self._about("web_search_call.in_progress")
                yield self._about("web_search_call.searching")
            case Searched():
                yield from self._close_search(event)

    def _close_text(self, closed: Closed) -> Iterator[JsonObject]:
        annotations = citations(closed.text, self._sources)
        logprobs = self._logprobs
        self._logprobs = []
        for index, each in enumerate(annotations):
            yield self._about("output_text.annotation.added", content_index=0, annotation_index=index, annotation=each)
        part = _text_part(closed.text, annotations, logprobs)
        yield self._about("output_text.done", content_index=0, text=closed.text, logprobs=logprobs)
        yield self._about("content_part.done", content_index=0, part=part)
        yield self._done(_status(closed), content=[part])

    def _reasoning(self, event: Opened | Delta | Closed) -> Iterator[JsonObject]:
        names = self._thought_names
        place = {f"{names.field}_index": 0}
        if isinstance(event, Opened):
            yield self._add("rs_", type="reasoning", summary=[], content=[])
            yield self._about(f"{names.part_event}.added", **place, part={"type": names.part_type, "text": ""})
        elif isinstance(event, Delta):
            yield self._about(f"{names.text_event}.delta", **place, delta=event.text)
        else:
            part = {"type": names.part_type, "text": event.text}
            yield self._about(f"{names.text_event}.done", **place, text=event.text)
            yield self._about(f"{names.part_event}.done", **place, part=part)
            fields: JsonObject = {names.field: [part]}
            if self._encrypted:
                fields["encrypted_content"] = opaque.pack(event.text)
            yield self._done(_status(event), **fields)

    def _call(self, call: ToolCall) -> Iterator[JsonObject]:
        origin = self._origins[call.name]
        names = {"call_id": call.id, "name": origin.name}
        if origin.namespace:
            names["namespace"] = origin.namespace
        if origin.custom:
            yield self._add("ctc_", type="custom_tool_call", **names, input="")
            yield self._about("custom_tool_call_input.delta", delta=call.free_text)
            yield self._about("custom_tool_call_input.done", name=origin.name, input=call.free_text)
            yield self._done("completed", input=call.free_text)
        else:
            arguments = call.json
            yield self._add("fc_", type="function_call", **names, arguments="")
            yield self._about("function_call_arguments.delta", delta=arguments)
            yield self._about("function_call_arguments.done", name=origin.name, arguments=arguments)
            yield self._done("completed", arguments=arguments)

    def _close_search(self, searched: Searched) -> Iterator[JsonObject]:
        self._sources += searched.sources
        sources = [{"type": "url", "url": each.url} for each in searched.sources]
        action = self.output[-1]["action"] | {"sources": sources}
        results = [{"type": "text_result", **vars(each)} for each in searched.sources]
        if searched.error:
            yield self._done("failed", action=action, results=results)
        else:
            yield self._about("web_search_call.completed")
            yield self._done("completed", action=action, results=results)

    def _add(self, prefix: str, **fields: object) -> JsonObject:
        self.output.append({"id": new_id(prefix), "status": "in_progress", **fields})
        return {"type": "response.output_item.added", "output_index": len(self.output) - 1, "item": self.output[-1]}

    def _done(self, status: str, **fields: object) -> JsonObject:
        self.output[-1] = self.output[-1] | fields | {"status": status}
        return {"type": "response.output_item.done", "output_index": len(self.output) - 1, "item": self.output[-1]}

    def _about(self, kind: str, **fields: object) -> JsonObject:
        """An event about the latest item."""
        return {
            "type": f"response.{kind}",
            "item_id": self.output[-1]["id"],
            "output_index": len(self.output) - 1,
            **fields,
        }


def _status(closed: Closed) -> str:
    return "incomplete" if closed.cut else "completed"


def _text_part(text: str, annotations: list[JsonObject], logprobs: list[Encoded]) -> JsonObject:
    return {"type": "output_text", "text": text, "annotations": annotations, "logprobs": logprobs}
