"""A Messages request as a conversation."""

from collections.abc import Iterator

from serve_app.api import opaque
from serve_app.api.files import file_parts, text_file_parts
from serve_app.api.messages import schema
from serve_app.api.messages.tools import Toolbox
from serve_app.api.schema import refuse_fields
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
from serve_app.events import Searched, Source
from serve_app.generation.search import search_result

# Claude Code's first system block. It changes with every request, which would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


def conversation_of(request: schema.CountRequest, toolbox: Toolbox) -> Conversation:
    texts = [block.text for block in request.system]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text for text in texts]
    messages = [Message("system", [Text(text) for text in texts if text])]
    for message in request.messages:
        messages += _messages(message, toolbox)
    form = request.output_config.format or request.output_format
    last = messages[-1]
    return Conversation(
        [message for message in messages if message.parts or message.role == "user"],
        toolbox.declared,
        thinking=request.thinking.type != "disabled",
        continue_final_message=last.role == "assistant" and any(isinstance(part, Text) for part in last.parts[-1:]),
        tool_choice=toolbox.choice,
        answer_schema=form.schema_ if form else None,
    )


def options_of(request: schema.MessagesRequest, toolbox: Toolbox) -> Options:
    refuse_fields(mcp_servers=request.mcp_servers)
    return request.options(
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        thinking_budget=request.thinking.budget_tokens,
        web_search=toolbox.web_search,
    )


def _messages(message: schema.InputMessage, toolbox: Toolbox) -> list[Message]:
    """Results first, then any change to the tools, then what is said. Earlier tokens never change."""
    results: list[Part] = []
    changes: list[Part] = []
    said: list[Part] = []
    for block in message.content:
        if isinstance(block, schema.ToolResultBlock):
            results.append(_result(block))
            names = [each.tool_name for each in block.content if isinstance(each, schema.ToolReference)]
            changes += [tool for name in names for tool in toolbox.find(name)]
        elif isinstance(block, schema.ToolChangeBlock):
            (said if message.role == "system" else changes).extend(_changes(block, toolbox))
        else:
            if message.role != "assistant" and isinstance(block, schema.ToolUseBlock | schema.ThinkingBlock):
                raise InvalidRequest(f"messages: only the assistant's messages may hold {block.type}.", "messages")
            said += _parts(block)
    leading = [each for each in (Message("tool", results), Message("system", changes)) if each.parts]
    return [*leading, Message(message.role, said)] if said or not leading else leading


def _result(block: schema.ToolResultBlock) -> ToolResult:
    parts = [part for each in block.content for part in _parts(each)]
    return ToolResult.of_parts(parts, block.tool_use_id, is_error=block.is_error)


def _changes(block: schema.ToolChangeBlock, toolbox: Toolbox) -> list[Part]:
    if isinstance(block.tool, schema.ChangedByDefinition):
        tools = [tool] if (tool := toolbox.define(block.tool.definition)) else []
    else:
        tools = toolbox.find(block.tool.name)
    return [tool if block.type == "tool_addition" else Withdrawal(tool.name) for tool in tools]


def _parts(block: schema.Block | schema.ToolReference) -> Iterator[Part]:
    match block:
        case schema.TextBlock(text=text) | schema.CompactionBlock(content=text):
            yield Text(text)
        case schema.ImageBlock(source=schema.UrlSource(url=url)):
            yield Image(url)
        case schema.ImageBlock(source=schema.Base64Source() as source):
            yield Image(f"data:{source.media_type};base64,{source.data}")
        case schema.DocumentBlock():
            yield from _document(block)
        case schema.SearchResultBlock():
            yield Text("\n".join([f"{block.title} ({block.source})", *(each.text for each in block.content)]))
        case schema.ToolReference():
            yield Text(f"Found the tool {block.tool_name}.")
        case schema.ThinkingBlock():
            yield Thought(block.thinking or opaque.unpack(block.signature))
        case schema.ToolUseBlock():
            yield ToolCall(block.name, block.input, block.id)
        case schema.WebSearchResultBlock():
            yield search_result(_searched(block), block.tool_use_id)


def _document(block: schema.DocumentBlock) -> Iterator[Part]:
    source, heading = block.source, "\n".join(filter(None, (block.title, block.context)))
    if source.type in ("text", "content"):
        yield from text_file_parts(heading, source.data)
    else:
        inline = f"data:{source.media_type};base64,{source.data}" if source.type == "base64" else ""
        yield from file_parts(heading, inline)
    for each in source.content:
        yield from _parts(each)


def _searched(block: schema.WebSearchResultBlock) -> Searched:
    if isinstance(block.content, schema.WebSearchError):
        return Searched("", [], block.content.error_code)
    return Searched("", [Source(each.url, each.title, opaque.unpack(each.encrypted_content)) for each in block.content])
