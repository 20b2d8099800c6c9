"""A Responses request as a conversation."""

from collections.abc import Sequence
from itertools import groupby

from serve_app.api.responses import schema
from serve_app.api.responses.hosted import hosted_message
from serve_app.api.responses.tools import Toolbox, qualified
from serve_app.api.shared import opaque
from serve_app.api.shared.files import file_parts, image_part, unshown
from serve_app.api.shared.foreign import foreign_part
from serve_app.api.shared.translation import answer_schema, effort_thinks, has_failed, refuse_fields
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
from serve_app.events import Searched, WebSource
from serve_app.generation.search import search_call, search_result

# Content that OpenAI has encrypted begins like this. With any other server, Codex puts plain text in that field.
_CIPHERTEXT = "gAAAAA"


def conversation_of(
    request: schema.InputTokensRequest, history: Sequence[schema.InputItem], toolbox: Toolbox
) -> Conversation:
    refuse_fields(
        conversation=request.conversation,
        prompt=request.prompt,
        previous_input_messages=request.previous_input_messages,
        compaction_trigger=history and history[-1].type == "compaction_trigger",
    )
    if not history and not request.instructions:
        raise InvalidRequest("input is empty.", "input")
    _check_outputs(history)
    tools = toolbox.define(request.tools)
    messages = _messages(history, toolbox)
    if request.instructions:
        messages.insert(0, Message("system", [Text(request.instructions)]))
    text, reasoning = _latest_configuration(request, history)
    form = text.format
    return Conversation(
        messages,
        tools,
        thinking=_thinks(request, reasoning),
        preserves_thoughts=request.chat_template_kwargs.preserve_thinking,
        tool_choice=toolbox.choice(request),
        answer_schema=answer_schema(form.type, form.schema_, form.description, "text.format"),
    )


def options_of(request: schema.ResponsesRequest, toolbox: Toolbox) -> Options:
    refuse_fields(
        background=request.background,
        moderation=request.moderation,
        multi_agent=request.multi_agent.enabled,
        logit_bias=request.logit_bias,
        structured_outputs=request.structured_outputs,
    )
    with_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
    return request.options(
        request.sampling_params(top_logprobs=request.top_logprobs if with_logprobs else None),
        max_tokens=0 if request.prompt_cache_options.prewarm else request.max_output_tokens,
        stop=request.stop,
        truncate=request.truncation == "auto",
        web_search=toolbox.web_search,
    )


def _latest_configuration(
    request: schema.InputTokensRequest, history: Sequence[schema.InputItem]
) -> tuple[schema.TextOptions, schema.Reasoning]:
    """An update in the history overrides the request's own fields."""
    text = request.text
    reasoning = request.reasoning
    for item in history:
        if isinstance(item, schema.UpdateItem):
            if item.text:
                text = item.text
            if item.reasoning.effort:
                reasoning = item.reasoning
    return text, reasoning


def _thinks(request: schema.InputTokensRequest, reasoning: schema.Reasoning) -> bool:
    switch = request.chat_template_kwargs.enable_thinking
    if switch is not None:
        return switch
    if reasoning.effort:
        return effort_thinks(reasoning.effort)
    return reasoning.wants_summary


def _check_outputs(history: Sequence[schema.InputItem]) -> None:
    calls = set()
    for item in history:
        if isinstance(item, schema.CallItem):
            calls.add(item.call_id)
        elif isinstance(item, schema.OtherItem):
            calls.add(str(item.fields.get("call_id") or item.id))
        elif isinstance(item, schema.OutputItem) and item.call_id and item.call_id not in calls:
            raise InvalidRequest(f"No tool call found for the output with call_id {item.call_id[:100]!r}.", "input")


def _messages(history: Sequence[schema.InputItem], toolbox: Toolbox) -> list[Message]:
    """The items of one reply become one message, so that parallel calls stay together."""
    one_per_item = [_message(item, toolbox) for item in history]
    kept = [message for message in one_per_item if message.parts or message.role == "user"]
    messages = []
    for role, run in groupby(kept, key=lambda message: message.role):
        if role == "assistant":
            parts = [part for message in run for part in message.parts]
            messages.append(Message(role, parts))
        else:
            messages.extend(run)
    return messages


def _message(item: schema.InputItem, toolbox: Toolbox) -> Message:
    match item:
        case schema.MessageItem():
            role = "system" if item.role == "developer" else item.role
            return Message(role, _parts(item.content))
        case schema.AgentMessageItem():
            heading = f"Message from {item.author or 'an agent'} to {item.recipient or 'you'}:"
            return Message("user", [Text(heading), *_parts(item.content)])
        case schema.ReasoningItem():
            return Message("assistant", _thought(item))
        case schema.CallItem():
            return Message("assistant", [_call(item)])
        case schema.OutputItem():
            return Message("tool", [_result(item)])
        case schema.SearchItem():
            return Message("assistant", _search(item))
        case schema.ToolsItem():
            return Message("system", toolbox.define(item.tools))
        case schema.UpdateItem():
            return Message("system", toolbox.update(item.tools))
        case schema.OtherItem():
            return hosted_message(item)
    raise AssertionError("references are resolved before this")


def _thought(item: schema.ReasoningItem) -> list[Part]:
    content = "\n".join(part.text for part in item.content)
    summary = "\n".join(part.text for part in item.summary)
    text = content or opaque.unpack(item.encrypted_content) or summary
    return [Thought(text)] if text else []


def _search(item: schema.SearchItem) -> list[Part]:
    query = item.action.query or " ".join(item.action.queries)
    found = item.results or item.action.sources
    sources = [WebSource(each.url, each.title, each.snippet) for each in found]
    error = "unavailable" if item.status == "failed" else None
    return [search_call(query, item.id), search_result(Searched(query, sources, error), item.id)]


def _call(item: schema.CallItem) -> ToolCall:
    name = qualified(item.name, item.namespace)
    if item.type == "custom_tool_call":
        return ToolCall(name, {FREE_TEXT: item.input}, item.call_id)
    return ToolCall.from_json(name, item.arguments, item.call_id)


def _result(item: schema.OutputItem) -> ToolResult:
    """Codex sends a timer's tick, or word from another thread, as an output with no call_id."""
    return ToolResult.of_parts(
        _parts(item.output),
        item.call_id,
        name=qualified(item.name, item.namespace) if item.name else None,
        is_error=has_failed(item.status),
        answers_a_call=bool(item.call_id),
    )


def _parts(content: schema.Content) -> list[Part]:
    parts: list[Part] = []
    for part in content:
        match part:
            case schema.InputText():
                parts.append(Text(part.text))
            case schema.InputImage():
                parts.append(image_part(part.image_url or ""))
            case schema.InputFile():
                parts += file_parts(part.filename, part.file_data)
            case schema.EncryptedContent() if part.encrypted_content.startswith(_CIPHERTEXT):
                parts.append(unshown("", "a message that another server encrypted"))
            case schema.EncryptedContent():
                parts.append(Text(part.encrypted_content))
            case _:
                parts.append(foreign_part(part))
    return parts
