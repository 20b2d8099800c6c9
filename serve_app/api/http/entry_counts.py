"""Refuse a body whose lists are far too long, before anything is done for each of their entries."""

from typing import Any

from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest
from serve_app.generation.plan import MAX_MESSAGES, MAX_TOOLS

MAX_ITEMS = 4 * MAX_MESSAGES  # One message may take several of Responses' items.
MAX_PARTS = 10 * MAX_MESSAGES
MAX_LISTED_TOOLS = 10_000  # Only those that reach the prompt count towards MAX_TOOLS.

_TOOL_LISTS = {"tools", "add", "remove", "replace"}
_PART_LISTS = {"system", "content", "output", "summary", "thinking", "reasoning", "text", "results", "sources"}
_CALL_LISTS = {"tool_calls", "tool_responses", "tool_changes", "input_examples"}
_TOOL_WRAPPERS = {"tool_choice", "allowed_tools", "tool", "function", "custom", "definition"}
_PART_WRAPPERS = {"source", "action", "prediction"}
# The count looks only inside fields with these names.
_FOLLOWED = _TOOL_LISTS | _PART_LISTS | _CALL_LISTS | _TOOL_WRAPPERS | _PART_WRAPPERS


def check_counts(body: JsonObject) -> None:
    messages = _history(body, "messages", MAX_MESSAGES, noun="messages")
    items = _history(body, "input", MAX_ITEMS, noun="items")
    _check_nested([body, *messages, *items])


def _history(body: JsonObject, name: str, most: int, noun: str) -> list[Any]:
    entries = body.get(name)
    if not isinstance(entries, list):
        return []
    if len(entries) > most:
        raise InvalidRequest(f"A conversation may have at most {most:,} {noun}.", name)
    return entries


def _check_nested(pending: list[Any]) -> None:
    """It does not recurse, because the body's depth has not been checked yet."""
    tools = 0
    parts = 0
    while pending:
        entry = pending.pop()
        if not isinstance(entry, dict):
            continue
        for name in _FOLLOWED & entry.keys():
            value = entry[name]
            if isinstance(value, list):
                if name in _TOOL_LISTS:
                    tools += len(value)
                else:
                    parts += len(value)
                pending += value
            elif isinstance(value, dict):
                if value.get("type") == "tool_definition":
                    tools += 1
                pending.append(value)
        if tools > MAX_LISTED_TOOLS:
            limits = f"{MAX_TOOLS:,} tools, or {MAX_LISTED_TOOLS:,} with those that are deferred or left out"
            raise InvalidRequest(f"A request may have at most {limits}.", "tools")
        if parts > MAX_PARTS:
            raise InvalidRequest(f"A request may have at most {MAX_PARTS:,} parts, calls and examples in all.")
