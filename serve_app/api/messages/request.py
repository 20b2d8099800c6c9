"""A Messages request as a conversation."""

from collections.abc import Iterable, Iterator
from typing import Any

from serve_app.api.messages import schema
from serve_app.api.messages.tools import Toolbox
from serve_app.api.shared import opaque
from serve_app.api.shared.by_type import Other
from serve_app.api.shared.files import file_parts, image_part, text_file_parts
from serve_app.api.shared.foreign import describe, foreign_part, readable
from serve_app.api.shared.translation import has_failed, refuse_fields
from serve_app.conversation import (
    Conversation,
    Image,
    Message,
    Options,
    Part,
    Text,
    Thought,
    ToolCall,
    ToolResult,
    Withdrawal,
)
from serve_app.errors import InvalidRequest
from serve_app.events import Searched, WebSource
from serve_app.generation.search import search_result

# Claude Code's first system block. It changes with every request, which would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


def conversation_of(request: schema.CountRequest, toolbox: Toolbox) -> Conversation:
    _refuse_held_state(request)
    messages = [_system_message(request), *_history(request, toolbox)]
    messages = [message for message in messages if message.parts or message.role == "user"]
    form = request.output_config.format or request.output_format
    return Conversation(
        messages,
        toolbox.declared,
        thinking=_thinks(request),
        preserves_thoughts=request.chat_template_kwargs.preserve_thinking,
        continue_final_message=_ends_in_an_answer(messages),
        tool_choice=toolbox.choice,
        answer_schema=form.schema_ if form else None,
    )


def options_of(request: schema.MessagesRequest, toolbox: Toolbox) -> Options:
    refuse_fields(mcp_servers=request.mcp_servers, compaction=request.compaction is not None)
    return request.options(
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        thinking_budget=request.thinking.budget_tokens,
        web_search=toolbox.web_search,
    )


def _refuse_held_state(request: schema.CountRequest) -> None:
    """Such a request leaves out part of its conversation."""
    if request.thread.type != "create":
        message = "thread: this server holds no threads, so it cannot continue one. Send the whole conversation."
        raise InvalidRequest(message, "thread")
    if request.resumption.token:
        raise InvalidRequest("resumption: this server cannot resume a turn from a token.", "resumption")


def _thinks(request: schema.CountRequest) -> bool:
    switch = request.chat_template_kwargs.enable_thinking
    if switch is not None:
        return switch
    return request.thinking.type != "disabled"


def _system_message(request: schema.CountRequest) -> Message:
    parts = []
    for block in request.system:
        text = block.text
        if text.startswith(_BILLING_LINE):
            _, _, text = text.partition("\n")
        if text:
            parts.append(Text(text))
    return Message("system", parts)


def _history(request: schema.CountRequest, toolbox: Toolbox) -> list[Message]:
    user_indices = [index for index, message in enumerate(request.messages) if message.role == "user"]
    last_user = max(user_indices, default=0)
    history = []
    for index, message in enumerate(request.messages):
        if message.clear_at == "next_user_message" and index < last_user:
            message = _without_text(message)
        history += _messages(message, toolbox)
    return history


def _without_text(message: schema.InputMessage) -> schema.InputMessage:
    """A message that has been cleared loses its text, but its changes to the tools stay in force."""
    kept = [block for block in message.content if not isinstance(block, schema.TextBlock)]
    return message.model_copy(update={"content": kept})


def _ends_in_an_answer(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].role == "assistant" and isinstance(messages[-1].parts[-1], Text)


def _messages(message: schema.InputMessage, toolbox: Toolbox) -> list[Message]:
    """One message becomes up to three: its tool results, its changes to the tools, and what it says.

    A change to the tools is told where it happens, so that the prompt's earlier tokens never change.
    """
    results: list[Part] = []
    changes: list[Part] = []
    said: list[Part] = []
    for block in message.content:
        if message.role == "system":
            said += _changes(block, toolbox)
        else:
            changes += _changes(block, toolbox)
        for part in _parts(block):
            if message.role == "assistant":  # A hosted tool's result stays beside its call.
                said.append(part)
            elif isinstance(part, ToolResult):
                results.append(part)
            else:
                said.append(_outside_an_answer(part, block.type))
    messages = []
    if results:
        messages.append(Message("tool", results))
    if changes:
        messages.append(Message("system", changes))
    if said or not messages:
        messages.append(Message(message.role, said))
    return messages


def _outside_an_answer(part: Part, kind: str) -> Part:
    """Only the model thinks and calls. From anyone else those are text."""
    refusal = f"messages: only the assistant's messages may hold {kind}."
    if isinstance(part, ToolCall):
        return Text(describe(kind, {"name": part.name, "input": part.arguments}), refusal)
    if isinstance(part, Thought):
        return Text(describe(kind, {"thinking": part.text}), refusal)
    return part


def _changes(block: schema.Block, toolbox: Toolbox) -> list[Part]:
    match block:
        case schema.ToolChangeBlock():
            return _change(block, toolbox)
        case schema.CompactionBlock():
            return [part for each in block.tool_changes for part in _change(each, toolbox)]
        case schema.ToolResultBlock():
            names = [each.tool_name for each in block.content if isinstance(each, schema.ToolReference)]
            return [tool for name in names for tool in toolbox.find(name)]
        case Other(type="tool_search_tool_result", fields={"content": {"tool_references": list(references)}}):
            names = [str(each.get("tool_name")) for each in references if isinstance(each, dict)]
            return [tool for name in names for tool in toolbox.find_deferred(name)]
    return []


def _change(block: schema.ToolChangeBlock, toolbox: Toolbox) -> list[Part]:
    match block.tool:
        case schema.ChangedByDefinition(definition=definition):
            name = definition.name or definition.type
            defined = toolbox.define(definition)
            tools = [defined] if defined else []
        case schema.ChangedByName(name=name):
            tools = toolbox.find(name)
        case Other() as hosted:
            name = describe(hosted.type, hosted.fields)
            tools = []
    if not tools:
        return [Text(f"The tool {name} is not available.")]
    if block.type == "tool_addition":
        return list(tools)
    return [Withdrawal(tool.name) for tool in tools]


def _parts(block: schema.Block | schema.ToolReference) -> Iterator[Part]:
    match block:
        case schema.TextBlock():
            yield Text(block.text)
        case schema.CompactionBlock() if block.content:  # One without content has failed, and changes nothing.
            yield Text(block.content)
        case schema.ImageBlock(source=schema.UrlSource(url=url)):
            yield Image(url)
        case schema.ImageBlock(source=schema.Base64Source() as source):
            yield image_part(f"data:{source.media_type};base64,{source.data}")
        case schema.ImageBlock():
            yield image_part("")
        case schema.DocumentBlock():
            yield from _document(block)
        case schema.SearchResultBlock():
            heading = f"{block.title} ({block.source})"
            texts = [each.text for each in block.content]
            yield Text("\n".join([heading, *texts]))
        case schema.ToolReference():
            yield Text(f"Found the tool {block.tool_name}.")
        case schema.ThinkingBlock():
            yield Thought(block.thinking or opaque.unpack(block.signature))
        case schema.ToolUseBlock():
            name = f"{block.server_name}.{block.name}" if block.server_name else block.name
            yield ToolCall(name, block.input, block.id)
        case schema.ToolResultBlock():
            yield _result(block)
        case schema.WebSearchResultBlock():
            yield search_result(_searched(block), block.tool_use_id)
        case Other(fields={"tool_use_id": str(call_id), "content": content}):
            yield _hosted_result(content, call_id)
        case Other() if block.type != "fallback":  # Anthropic does not show that one to its models either.
            yield foreign_part(block)


def _result(block: schema.ToolResultBlock) -> ToolResult:
    parts = [part for each in block.content for part in _nested_parts(each)]
    if block.status == "running":
        parts.append(Text("[The call is still running.]"))
    return ToolResult.of_parts(parts, block.tool_use_id, is_error=block.is_error or has_failed(block.status))


def _nested_parts(block: schema.Shown | schema.ToolReference) -> Iterable[Part]:
    if isinstance(block, Other):
        return [foreign_part(block)]
    return _parts(block)


def _hosted_result(content: Any, call_id: str) -> ToolResult:
    is_error = isinstance(content, dict) and "error_code" in content
    return ToolResult(readable(content), call_id, is_error=is_error)


def _document(block: schema.DocumentBlock) -> Iterator[Part]:
    source = block.source
    heading = "\n".join(filter(None, (block.title, block.context)))
    if source.type in ("text", "content"):
        yield from text_file_parts(heading, source.data)
    elif source.type == "base64":
        yield from file_parts(heading, f"data:{source.media_type};base64,{source.data}")
    else:  # The document is only referred to, by a URL or an id.
        yield from file_parts(heading, "")
    for each in source.content:
        yield from _nested_parts(each)


def _searched(block: schema.WebSearchResultBlock) -> Searched:
    if isinstance(block.content, schema.WebSearchError):
        return Searched("", [], block.content.error_code)
    sources = [WebSource(each.url, each.title, opaque.unpack(each.encrypted_content)) for each in block.content]
    return Searched("", sources)
