"""A Chat Completions request as a conversation."""

from dataclasses import replace

from serve_app.api.chat import schema
from serve_app.api.shared.by_type import Other
from serve_app.api.shared.files import file_parts, image_part, unshown
from serve_app.api.shared.foreign import foreign_part
from serve_app.api.shared.translation import effort_thinks, has_failed, refuse_fields, with_examples
from serve_app.conversation import (
    FREE_TEXT,
    Conversation,
    Message,
    Options,
    Part,
    Text,
    Thought,
    Tool,
    ToolCall,
    ToolChoice,
    ToolResult,
)
from serve_app.errors import InvalidRequest
from serve_app.gemma.prompt.images import PUBLISHED_SETTINGS


def conversation_of(request: schema.ChatPrompt) -> Conversation:
    refuse_fields(documents=request.documents, chat_template=request.chat_template)
    conversation = replace(
        request.form,
        messages=[_message(message) for message in request.messages],
        tools=[_tool(tool) for tool in request.tools],
        thinking=_thinks(request),
        continue_final_message=request.continues,
        preserves_thoughts=request.chat_template_kwargs.preserve_thinking,
        tool_choice=_tool_choice(request),
    )
    if conversation.images:
        repeats_the_defaults = request.mm_processor_kwargs.items() <= PUBLISHED_SETTINGS.items()
        refuse_fields(
            mm_processor_kwargs=not repeats_the_defaults, media_io_kwargs=request.media_io_kwargs.get("image")
        )
    return conversation


def options_of(request: schema.ChatRequest) -> Options:
    refuse_fields(
        functions=request.functions,
        function_call=request.function_call not in ("auto", "none"),
        audio=request.audio,
        web_search_options=request.web_search_options is not None,
        moderation=request.moderation,
        echo=request.echo and request.messages[-1].role in ("assistant", "model"),  # vLLM echoes only such a message.
    )
    if not request.add_generation_prompt and not request.continues:
        message = "add_generation_prompt: false is supported only with continue_final_message."
        raise InvalidRequest(message, "add_generation_prompt")
    with_logprobs = request.logprobs or request.top_logprobs or request.logprob_token_ids
    sampling = request.sampling_params(
        top_logprobs=request.top_logprobs if with_logprobs else None,
        include_drafts=request.stream and request.stream_options.include_drafts,
    )
    return request.options(
        sampling,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        thinking_budget=_thinking_budget(request),
        lists_every_token=request.return_token_ids,
    )


def _thinks(request: schema.ChatPrompt) -> bool:
    """The first switch that is set decides, or else the first effort. With neither, a budget turns thinking on."""
    spellings = [request.thinking, request.reasoning, request.think]
    switches = [request.enable_thinking, request.chat_template_kwargs.enable_thinking]
    switches += [each.switch for each in spellings]
    for switch in switches:
        if switch is not None:
            return switch
    efforts = [request.reasoning_effort]
    efforts += [each.effort for each in spellings]
    for effort in efforts:
        if effort:
            return effort_thinks(effort)
    return _thinking_budget(request) is not None


def _thinking_budget(request: schema.ChatPrompt) -> int | None:
    for options in (request.thinking, request.reasoning):
        if options.budget_tokens > 0:
            return options.budget_tokens
    return None


def _parts(part: schema.ContentPart) -> list[Part]:
    match part:
        case schema.TextPart():
            return [Text(part.text)]
        case schema.ImagePart():
            return [image_part(part.image_url.url)]
        case schema.FilePart():
            return file_parts(part.file.filename, part.file.file_data)
        case Other():
            return [foreign_part(part)]
    return []


def _message(message: schema.ChatMessage) -> Message:
    content = [each for part in message.content for each in _parts(part)]
    match message.role:
        case "system" | "developer":
            return Message("system", content)
        case "user":
            return Message("user", content)
        case "tool" | "function":
            is_error = message.is_error or has_failed(str(message.status))
            result = ToolResult.of_parts(content, message.tool_call_id, name=message.name, is_error=is_error)
            return Message("tool", [result])
    return _assistant_message(message, content)


def _assistant_message(message: schema.ChatMessage, content: list[Part]) -> Message:
    reasoning = message.reasoning_content or message.reasoning or _reasoning_in_parts(message)
    thought = [Thought(reasoning)] if reasoning else []
    said = [part for part in (*content, Text(message.refusal)) if part != Text("")]
    if message.audio:
        said.append(unshown("", "a reply in audio"))
    calls = [_call(call) for call in (*message.tool_calls, message.function_call) if call]
    results = [ToolResult(result.response, name=result.name) for result in message.tool_responses]
    if results:  # Gemma's own form holds calls and their results in one message, whose text follows the results.
        return Message("assistant", [*thought, *calls, *results, *said])
    return Message("assistant", [*thought, *said, *calls])


def _reasoning_in_parts(message: schema.ChatMessage) -> str:
    texts = []
    for part in message.content:
        if isinstance(part, schema.ThinkingPart):
            texts += [each.text for each in part.thought]
    return "\n".join(texts)


def _call(call: schema.ReplayedCall) -> ToolCall:
    if call.type == "custom":
        return ToolCall(call.name, {FREE_TEXT: call.input}, call.id)
    if isinstance(call.arguments, str):
        return ToolCall.from_json(call.name, call.arguments, call.id)
    return ToolCall(call.name, call.arguments, call.id)


def _tool(tool: schema.ChatTool) -> Tool:
    if tool.type == "custom":
        return Tool.free_text(tool.name, tool.description, tool.format.grammar)
    return Tool(tool.name, with_examples(tool.description, tool.input_examples), tool.parameters, tool.strict)


def _tool_choice(request: schema.ChatPrompt) -> ToolChoice:
    choice = request.tool_choice
    parallel = request.parallel_tool_calls
    if isinstance(choice, schema.NamedChoice):
        return ToolChoice.named(choice.name)
    if isinstance(choice, schema.AllowedChoice):
        return ToolChoice(choice.allowed_tools.mode, [tool.name for tool in choice.allowed_tools.tools], parallel)
    if choice == "any":
        return ToolChoice("required", parallel=parallel)
    return ToolChoice(choice, parallel=parallel)
