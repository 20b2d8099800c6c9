"""A Responses request as a conversation."""

from collections.abc import Sequence

from serve_app.api import opaque
from serve_app.api.files import file_parts, image_part
from serve_app.api.responses import schema
from serve_app.api.responses.tools import Toolbox, qualified
from serve_app.api.schema import answer_schema, effort_thinks, has_failed, refuse_fields
from serve_app.conversation import (
    FREE_TEXT,
    Conversation,
    Message,
    Options,
    Part,
    Text,
    Thought,
    ToolCall,
    ToolResult,
)
from serve_app.errors import InvalidRequest
from serve_app.events import Searched, Source
from serve_app.generation.search import search_call, search_result


def conversation_of(
    request: schema.InputTokensRequest, items: Sequence[schema.InputItem], toolbox: Toolbox
) -> Conversation:
    refuse_fields(conversation=request.conversation, prompt=request.prompt)
    if not items and not request.instructions:
        raise InvalidRequest("input is empty.", "input")
    _check_outputs(items)
    tools = toolbox.define(request.tools)
    messages = [Message("system", [Text(request.instructions)])] if request.instructions else []
    for message in (_message(item, toolbox) for item in items):
        # The items of one reply are one message, so that parallel calls stay together.
        if (
            messages
            and messages[-1].role == message.role == "assistant"
            and isinstance(parts := messages[-1].parts, list)
        ):
            parts += message.parts
        elif message.parts or message.role == "user":
            messages.append(message)
    form = request.text.format
    return Conversation(
        messages,
        tools,
        thinking=_thinks(request),
        tool_choice=toolbox.choice(request),
        answer_schema=answer_schema(form.type, form.schema_, form.description, "text.format"),
    )


def options_of(request: schema.ResponsesRequest, toolbox: Toolbox) -> Options:
    refuse_fields(background=request.background)
    with_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
    return request.options(
        max_tokens=request.max_output_tokens,
        top_logprobs=request.top_logprobs if with_logprobs else None,
        truncate=request.truncation == "auto",
        web_search=toolbox.web_search,
    )


def _thinks(request: schema.InputTokensRequest) -> bool:
    if (switch := request.chat_template_kwargs.enable_thinking) is not None:
        return switch
    reasoning = request.reasoning
    return effort_thinks(reasoning.effort) if reasoning.effort else reasoning.summary not in (None, "none")


def _check_outputs(items: Sequence[schema.InputItem]) -> None:
    calls = set()
    for item in items:
        if isinstance(item, schema.CallItem):
            calls.add(item.call_id)
        elif isinstance(item, schema.OutputItem) and item.call_id not in calls:
            raise InvalidRequest(f"No tool call found for the output with call_id {item.call_id[:100]!r}.", "input")


def _message(item: schema.InputItem, toolbox: Toolbox) -> Message:
    match item:
        case schema.MessageItem():
            return Message("system" if item.role == "developer" else item.role, _parts(item.content))
        case schema.ReasoningItem():
            content, summary = ("\n".join(part.text for part in parts) for parts in (item.content, item.summary))
            text = content or opaque.unpack(item.encrypted_content) or summary
            return Message("assistant", [Thought(text)] if text else [])
        case schema.CallItem():
            return Message("assistant", [_call(item)])
        case schema.OutputItem():
            return Message(
                "tool", [ToolResult.of_parts(_parts(item.output), item.call_id, is_error=has_failed(item.status))]
            )
        case schema.SearchItem():
            query = item.action.query or " ".join(item.action.queries)
            sources = [Source(each.url, each.title, each.snippet) for each in item.results or item.action.sources]
            searched = Searched(query, sources, "unavailable" if item.status == "failed" else None)
            return Message("assistant", [search_call(query, item.id), search_result(searched, item.id)])
        case schema.ToolsItem():
            return Message("system", toolbox.define(item.tools))
    raise AssertionError("references are resolved before this")


def _call(item: schema.CallItem) -> ToolCall:
    name = qualified(item.name, item.namespace)
    if item.type == "custom_tool_call":
        return ToolCall(name, {FREE_TEXT: item.input}, item.call_id)
    return ToolCall.from_json(name, item.arguments, item.call_id)


def _parts(content: schema.Content) -> list[Part]:
    parts: list[Part] = []
    for part in content:
        if isinstance(part, schema.InputFile):
            parts += file_parts(part.filename, part.file_data)
        else:
            parts.append(Text(part.text) if isinstance(part, schema.InputText) else image_part(part.image_url))
    return parts
