"""Read the items that only OpenAI's own server writes, in a conversation that was begun there."""

from serve_app.api.responses.schema import OtherItem
from serve_app.api.shared.files import image_part, unshown
from serve_app.api.shared.foreign import describe, foreign_part, readable
from serve_app.api.shared.translation import has_failed
from serve_app.conversation import JsonObject, Message, Text, ToolCall, ToolResult

_OTHER_CALLS = {"program", "mcp_list_tools", "mcp_approval_request"}
_NOTES = {"current_time_reminder", "reasoning_deadline"}
# The store adds a status to every item, so showing it would change the prompt from one turn to the next.
_BOOKKEEPING = {"call_id", "status", "caller", "agent", "execution", "approval_request_id"}
_OUTCOMES = {"output", "outputs", "result", "results", "error", "tools"}
_COMPACTED = "[compaction: another server has replaced earlier messages with a summary that cannot be shown to you.]"


def hosted_message(item: OtherItem) -> Message:
    fields = {name: value for name, value in item.fields.items() if name not in _BOOKKEEPING}
    if item.type.endswith("_call") or item.type in _OTHER_CALLS:
        return Message("assistant", _call(item, fields))
    if item.type.endswith("_output") or item.type == "mcp_approval_response":
        # A local shell's output has no call_id, and gives it as its id.
        call_id = _text(item, "call_id") or _text(item, "approval_request_id") or item.id
        return Message("tool", [_result(item, fields, call_id)])
    if item.type in _NOTES:
        return Message("system", [Text(describe(item.type, fields))])
    if item.type in ("compaction", "compaction_summary"):
        return Message("user", [Text(_COMPACTED)])
    without_bookkeeping = OtherItem.model_validate(fields | {"type": item.type})
    return Message("user", [foreign_part(without_bookkeeping)])


def _call(item: OtherItem, fields: JsonObject) -> list[ToolCall | ToolResult]:
    """A call that no output can refer to holds its own result."""
    call_id = _text(item, "call_id") or item.id
    arguments = {name: value for name, value in fields.items() if name not in _OUTCOMES}
    call = ToolCall(item.type.removesuffix("_call"), readable(arguments), call_id)
    # The output of a tool search only declares the tools that were found.
    awaits_output = _text(item, "call_id") and item.type != "tool_search_call"
    if awaits_output or item.type == "mcp_approval_request":
        return [call]
    outcome = {name: value for name, value in fields.items() if name in _OUTCOMES}
    return [call, _result(item, outcome, call_id)]


def _result(item: OtherItem, outcome: JsonObject, call_id: str | None) -> ToolResult:
    name = item.type.removesuffix("_output").removesuffix("_call")
    is_error = has_failed(_text(item, "status")) or bool(outcome.get("error"))
    match outcome:
        case {"result": str(data)} if item.type == "image_generation_call" and data:
            picture = image_part(f"data:image/png;base64,{data}")
        case {"output": {"type": "computer_screenshot", "image_url": str(url)}}:
            picture = image_part(url)
        case {"output": {"type": "computer_screenshot"}}:
            picture = unshown("", "a screenshot that is not sent inline")
        case _:
            return ToolResult(readable(outcome), call_id, name, is_error)
    return ToolResult.of_parts([picture], call_id, name=name, is_error=is_error)


def _text(item: OtherItem, name: str) -> str:
    value = item.fields.get(name)
    return value if isinstance(value, str) else ""
