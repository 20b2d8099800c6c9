"""A Chat Completions request as a conversation."""

from serve_app.api.chat import schema
from serve_app.api.schema import answer_schema, effort_thinks, refuse_fields
from serve_app.conversation import (
    FREE_TEXT,
    Conversation,
    Image,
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


def conversation_of(request: schema.ChatPrompt) -> Conversation:
    form = request.response_format
    return Conversation(
        [_message(message) for message in request.messages],
        [_tool(tool) for tool in request.tools],
        thinking=_thinks(request),
        continue_final_message=request.continue_final_message,
        tool_choice=_tool_choice(request),
        answer_schema=answer_schema(form.type, (form.json_schema or form).schema_, "response_format"),
    )


def options_of(request: schema.ChatRequest) -> Options:
    refuse_fields(
        functions=request.functions,
        audio=request.audio,
        web_search_options=request.web_search_options is not None,
    )
    with_logprobs = request.logprobs or request.top_logprobs or request.logprob_token_ids
    return request.options(
        max_tokens=request.max_completion_tokens or request.max_tokens,
        top_logprobs=request.top_logprobs if with_logprobs else None,
        drafts=request.stream and request.stream_options.include_drafts,
    )


def _thinks(request: schema.ChatPrompt) -> bool:
    for explicit in (request.enable_thinking, request.chat_template_kwargs.enable_thinking):
        if explicit is not None:
            return explicit
    return effort_thinks(request.reasoning_effort or "none")


def _message(message: schema.ChatMessage) -> Message:
    content: list[Part] = [
        Text(part.text) if isinstance(part, schema.TextPart) else Image(part.image_url.url) for part in message.content
    ]
    match message.role:
        case "system" | "developer":
            return Message("system", content)
        case "user":
            return Message("user", content)
        case "tool" | "function":
            return Message("tool", [ToolResult.of_parts(content, message.tool_call_id, name=message.name)])
    reasoning = message.reasoning_content or message.reasoning
    thought = [Thought(reasoning)] if reasoning else []
    said = [part for part in (*content, Text(message.refusal)) if part != Text("")]
    calls = [_call(call) for call in (*message.tool_calls, message.function_call) if call]
    results = [ToolResult(result.response, name=result.name) for result in message.tool_responses]
    # Gemma's own form holds a whole loop in one message, whose text is what follows the results.
    return Message("assistant", [*thought, *calls, *results, *said] if results else [*thought, *said, *calls])


def _call(call: schema.ReplayedCall) -> ToolCall:
    if call.type == "custom":
        return ToolCall(call.name, {FREE_TEXT: call.input}, call.id)
    if isinstance(call.arguments, str):
        return ToolCall.from_json(call.name, call.arguments, call.id)
    return ToolCall(call.name, call.arguments, call.id)


def _tool(tool: schema.ChatTool) -> Tool:
    if tool.type == "custom":
        return Tool.free_text(tool.name, tool.description, tool.format.grammar)
    return Tool(tool.name, tool.description, tool.parameters, tool.strict)


def _tool_choice(request: schema.ChatPrompt) -> ToolChoice:
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, schema.NamedChoice):
        return ToolChoice("required", [choice.name], parallel=False)
    if isinstance(choice, schema.AllowedChoice):
        return ToolChoice(choice.allowed_tools.mode, [tool.name for tool in choice.allowed_tools.tools], parallel)
    return ToolChoice("required" if choice == "any" else choice, parallel=parallel)
