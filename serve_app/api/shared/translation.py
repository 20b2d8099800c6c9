"""Small steps that several protocols take in turning a request into a conversation."""

import json
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest


def answer_schema(kind: str, schema: JsonObject | None, description: str | None, param: str) -> JsonObject | None:
    """The JSON schema that one of OpenAI's formats asks for. `param` names the field in an error."""
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if schema is None:
        raise InvalidRequest(f"{param}: the type json_schema needs a schema.", param)
    if not description:
        return schema
    own_description = schema.get("description") or ""
    return schema | {"description": f"{description}\n{own_description}".strip()}


def with_examples(description: str, examples: list[Any]) -> str:
    return description + "".join(f"\nExample input: {json.dumps(each, ensure_ascii=False)}" for each in examples)


def has_failed(status: str) -> bool:
    """Whether a tool's result with this status is an error."""
    return status.lower() in ("failed", "error", "incomplete")


def refuse_fields(**given: object) -> None:
    """For fields that would change the reply, and that nothing here can honour."""
    for name, value in given.items():
        if value:
            raise InvalidRequest(f"{name} is not supported.", name)


def effort_thinks(effort: str) -> bool:
    return effort.lower() not in ("none", "minimal", "off", "false", "disabled")
