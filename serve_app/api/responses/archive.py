"""Stored responses: their format, and whose they are.

A record is zlib-compressed JSON. In version 1 it is {"version": 1, "response": ..., "input": [...]}, where the input
is the whole context, so that a response outlives those before it. The entry of an item holds its response's id.
"""

import asyncio
import json
import zlib

from serve_app.api.body import validate
from serve_app.api.responses import schema
from serve_app.conversation import JsonObject, new_id
from serve_app.errors import InvalidRequest, NotFound, PreviousResponseNotFound, RequestError
from serve_app.store.entries import Store

FORMAT_VERSION = 1


class Archive:
    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner

    async def save(self, response: JsonObject, context: list[schema.InputItem]) -> None:
        record: JsonObject = {
            "version": FORMAT_VERSION,
            "response": response,
            "input": [_as_stored(item) for item in context],
        }
        packed = await asyncio.to_thread(lambda: zlib.compress(json.dumps(record).encode()))
        # An item that came with an id belongs to the response that gave it one.
        named_here = [stored for stored, item in zip(record["input"], context, strict=True) if item.id is None]
        items = [*named_here, *response["output"]]
        pointers = {self._key("item", item["id"]): response["id"].encode() for item in items}
        await self._store.put(pointers | {self._key("response", response["id"]): packed})

    async def load(self, response_id: str) -> JsonObject:
        packed = await self._store.get(self._key("response", response_id))
        if packed is None:
            raise NotFound(f"There is no stored response {response_id[:100]!r}.")
        record = await asyncio.to_thread(lambda: json.loads(zlib.decompress(packed)))
        if record["version"] > FORMAT_VERSION:
            raise RequestError(f"The response was stored in format {record['version']}, by a newer release of Easel.")
        return record

    async def delete(self, response_id: str) -> None:
        if not await self._store.delete(self._key("response", response_id)):
            raise NotFound(f"There is no stored response {response_id[:100]!r}.")

    async def context_of(self, request: schema.InputTokensRequest) -> list[schema.InputItem]:
        """The previous response's items, then the request's own, with references replaced by what they name."""
        earlier = []
        if request.previous_response_id:
            try:
                earlier = _items(await self.load(request.previous_response_id))
            except NotFound:
                message = f"Previous response with id {request.previous_response_id[:100]!r} not found."
                raise PreviousResponseNotFound(message, "previous_response_id") from None
        known = {item["id"]: item for item in earlier}
        context = _validated(earlier)
        for item in request.input:
            if isinstance(item, schema.ReferenceItem) and item.id not in known:
                known |= await self._neighbours(item.id)
            context += _validated([known[item.id]]) if isinstance(item, schema.ReferenceItem) else [item]
        return context

    async def _neighbours(self, item_id: str) -> dict[str, JsonObject]:
        """The items of the response that holds this one. Later references are likely to name them too."""
        response_id = await self._store.get(self._key("item", item_id)) or b""
        try:
            return {item["id"]: item for item in _items(await self.load(response_id.decode()))}
        except NotFound:
            raise InvalidRequest(f"input: there is no stored item {item_id[:100]!r}.", "input") from None

    def _key(self, kind: str, id: str) -> str:
        return f"{self._owner}:{kind}:{id}"


def _items(record: JsonObject) -> list[JsonObject]:
    return [*record["input"], *record["response"]["output"]]


def _validated(items: list[JsonObject]) -> list[schema.InputItem]:
    return validate(schema.Context, {"input": items}).input


def _as_stored(item: schema.InputItem) -> JsonObject:
    """In the form that `input_items` returns."""
    stored = {"status": "completed"} | item.model_dump(exclude_unset=True) | {"id": item.id or new_id("item_")}
    match item:
        case schema.MessageItem():
            stored["content"] = [_part(part, item.role == "assistant") for part in item.content]
        case schema.OutputItem():
            parts = [_part(part, False) for part in item.output]
            stored["output"] = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
        case schema.ReasoningItem():
            stored.setdefault("summary", [])
        case schema.SearchItem():
            sources = [{"type": "url", "url": source.url} for source in item.action.sources]
            stored["action"] = item.action.model_dump() | {"type": "search", "sources": sources}
            stored["results"] = [{"type": "text_result"} | result.model_dump() for result in item.results]
        case schema.ToolsItem(type="additional_tools"):
            stored["role"] = "developer"
    return stored


def _part(part: schema.ContentPart, said_by_model: bool) -> JsonObject:
    if not isinstance(part, schema.InputText):
        return part.model_dump()
    if said_by_model:
        return {"type": "output_text", "text": part.text, "annotations": []}
    return {"type": "input_text", "text": part.text}
