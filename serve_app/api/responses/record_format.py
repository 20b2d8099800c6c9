"""The format of a stored response.

A record's value and its blobs are zlib-compressed JSON. In version 2 the value is
{"version": 2, "response": ..., "input": [[id, digest], ...], "output": [[id, digest], ...]}, and each item, without
its id, is the blob of that digest. The input is the whole history, so a response outlives those before it, and yet an
item is stored once however many turns repeat it. Version 1 had the items themselves in "input" and in the response.
"""

import hashlib
import json
import zlib

from serve_app.api.http.encoded_json import json_pieces
from serve_app.api.responses import schema
from serve_app.conversation import JsonObject, new_id
from serve_app.errors import RequestError
from serve_app.store.entries import StoredRecord

FORMAT_VERSION = 2
_DIGEST_LENGTH = 32


def pack_record(response: JsonObject, history: list[schema.InputItem]) -> tuple[StoredRecord, list[str]]:
    """The record, and the ids of the items that belong to it: those that it was the first to name."""
    blobs: dict[str, bytes] = {}

    def add_blob(item: JsonObject) -> tuple[str, str]:
        fields = {name: item[name] for name in sorted(item) if name != "id"}
        content = "".join(json_pieces(fields, ensure_ascii=True)).encode()
        digest = hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]
        blobs[digest] = zlib.compress(content)
        return item["id"], digest

    inputs = [add_blob(_as_stored(item)) for item in history]
    outputs = [add_blob(item) for item in response["output"]]
    value = {"version": FORMAT_VERSION, "response": response | {"output": []}, "input": inputs, "output": outputs}
    record = StoredRecord(response["id"], zlib.compress(json.dumps(value).encode()), blobs)

    new_input_ids = [id for (id, _), item in zip(inputs, history, strict=True) if item.id is None]
    output_ids = [id for id, _ in outputs]
    return record, new_input_ids + output_ids


def unpack_record(record: StoredRecord) -> JsonObject | None:
    """None if any item is missing, as when Redis has evicted the record's list of them."""
    value = json.loads(zlib.decompress(record.value))
    if value["version"] > FORMAT_VERSION:
        raise RequestError(f"The response was stored in format {value['version']}, by a newer release of Easel.")
    if value["version"] == 1:
        return value
    if any(digest not in record.blobs for _, digest in [*value["input"], *value["output"]]):
        return None
    contents = {digest: json.loads(zlib.decompress(blob)) for digest, blob in record.blobs.items()}
    inputs = [contents[digest] | {"id": id} for id, digest in value["input"]]
    outputs = [contents[digest] | {"id": id} for id, digest in value["output"]]
    return {"response": value["response"] | {"output": outputs}, "input": inputs}


def _as_stored(item: schema.InputItem) -> JsonObject:
    """In the form that `input_items` returns."""
    stored = {"status": "completed"} | item.model_dump(exclude_unset=True)
    stored["id"] = item.id or new_id("item_")
    match item:
        case schema.MessageItem():
            stored["content"] = [_part(part, said_by_model=item.role == "assistant") for part in item.content]
        case schema.OutputItem():
            stored["output"] = _tool_output(item)
        case schema.ReasoningItem():
            stored.setdefault("summary", [])
        case schema.SearchItem():
            sources = [{"type": "url", "url": source.url} for source in item.action.sources]
            stored["action"] = item.action.model_dump() | {"type": "search", "sources": sources}
            stored["results"] = [{"type": "text_result"} | result.model_dump() for result in item.results]
        case schema.ToolsItem(type="additional_tools"):
            stored["role"] = "developer"
    return stored


def _tool_output(item: schema.OutputItem) -> str | list[JsonObject]:
    parts = [_part(part, said_by_model=False) for part in item.output]
    if len(parts) == 1 and "text" in parts[0]:
        return parts[0]["text"]
    return parts


def _part(part: schema.ContentPart, said_by_model: bool) -> JsonObject:
    if not isinstance(part, schema.InputText):
        return part.model_dump()
    if said_by_model:
        return {"type": "output_text", "text": part.text, "annotations": []}
    return {"type": "input_text", "text": part.text}
