"""Stored responses: their format, and whose they are.

A record's value and its blobs are zlib-compressed JSON. In version 2 the value is
{"version": 2, "response": ..., "input": [[id, digest], ...], "output": [[id, digest], ...]}, and each item, without
its id, is the blob of that digest. The input is the whole context, so a response outlives those before it, and yet an
item is stored once however many turns repeat it. Version 1 had the items themselves in "input" and in the response.
"""

import hashlib
import json
import zlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from serve_app.api.auth.keys import Identity
from serve_app.api.http.body import validate
from serve_app.api.http.encoded_json import json_pieces
from serve_app.api.responses import schema
from serve_app.conversation import JsonObject, new_id
from serve_app.errors import InvalidRequest, NotFound, PreviousResponseNotFound, RequestError
from serve_app.store.entries import ResponseStore, StoredRecord
from serve_app.utils import thread_pool

FORMAT_VERSION = 2
T = TypeVar("T")


class Archive:
    def __init__(self, store: ResponseStore, identity: Identity) -> None:
        self._store = store
        self._identity = identity

    async def save(self, response: JsonObject, context: list[schema.InputItem]) -> None:
        await self._store.put(self._identity.owner, *await thread_pool.run(_packed, response, context))

    async def load(self, response_id: str) -> JsonObject:
        """Its "response", and the items of its "input"."""
        if (stored := await _opened(await self._under_any_owner(self._store.get, response_id))) is None:
            raise NotFound(f"There is no stored response {response_id[:100]!r}.")
        return stored

    async def delete(self, response_id: str) -> None:
        if not await self._under_any_owner(self._store.delete, response_id):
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
        references = [item.id for item in request.input if isinstance(item, schema.ReferenceItem)]
        for id in references:
            if id not in known:
                known |= await self._neighbours(id)
        named = {id: known[id] for id in references}
        stored = await thread_pool.run(_validated, [*earlier, *named.values()])
        by_id = dict(zip(named, stored[len(earlier) :], strict=True))
        own = [by_id[item.id] if isinstance(item, schema.ReferenceItem) else item for item in request.input]
        return stored[: len(earlier)] + own

    async def _neighbours(self, item_id: str) -> dict[str, JsonObject]:
        """The items of the response that holds this one. Later references are likely to name them too."""
        if (stored := await _opened(await self._under_any_owner(self._store.find, item_id))) is None:
            raise InvalidRequest(f"input: there is no stored item {item_id[:100]!r}.", "input")
        return {item["id"]: item for item in _items(stored)}

    async def _under_any_owner(self, action: Callable[[str, str], Awaitable[T]], name: str) -> T:
        """A name also has what its keys stored before they were listed under it."""
        identity = self._identity
        result = await action(identity.owner, name)
        if not result and identity.former_owners:
            for owner in await self._store.link(identity.owner, identity.former_owners):
                result = result or await action(owner, name)
        return result


def _packed(response: JsonObject, context: list[schema.InputItem]) -> tuple[StoredRecord, list[str]]:
    """The record, and the ids of the items that belong to it: those that it was the first to name."""
    blobs: dict[str, bytes] = {}

    def reference(item: JsonObject) -> tuple[str, str]:
        fields = {name: item[name] for name in sorted(item) if name != "id"}
        content = "".join(json_pieces(fields, ensure_ascii=True)).encode()
        digest = hashlib.sha256(content).hexdigest()[:32]
        blobs[digest] = zlib.compress(content)
        return item["id"], digest

    inputs = [reference(_as_stored(item)) for item in context]
    outputs = list(map(reference, response["output"]))
    value = {"version": FORMAT_VERSION, "response": response | {"output": []}, "input": inputs, "output": outputs}
    named_here = [each for each, item in zip(inputs, context, strict=True) if item.id is None]
    record = StoredRecord(response["id"], zlib.compress(json.dumps(value).encode()), blobs)
    return record, [id for id, _ in named_here + outputs]


async def _opened(record: StoredRecord | None) -> JsonObject | None:
    if record is None:
        return None
    thread_pool.weigh(record.whole_size(()))
    return await thread_pool.run(_unpacked, record)


def _unpacked(record: StoredRecord) -> JsonObject | None:
    """None if any item is missing, as when Redis has evicted the record's list of them."""
    value = json.loads(zlib.decompress(record.value))
    if value["version"] > FORMAT_VERSION:
        raise RequestError(f"The response was stored in format {value['version']}, by a newer release of Easel.")
    if value["version"] == 1:
        return value
    if any(digest not in record.blobs for _, digest in [*value["input"], *value["output"]]):
        return None
    contents = {digest: json.loads(zlib.decompress(blob)) for digest, blob in record.blobs.items()}
    inputs, outputs = ([contents[digest] | {"id": id} for id, digest in value[side]] for side in ("input", "output"))
    return {"response": value["response"] | {"output": outputs}, "input": inputs}


def _items(stored: JsonObject) -> list[JsonObject]:
    return [*stored["input"], *stored["response"]["output"]]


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
