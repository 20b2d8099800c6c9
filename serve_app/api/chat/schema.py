"""A Chat Completions request."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from serve_app.api.chat.tool_results import result_content
from serve_app.api.shared.answer_forms import AnswerForm
from serve_app.api.shared.by_type import ByType, Other, strings_as_parts
from serve_app.api.shared.choices_schema import ChoicesRequest
from serve_app.api.shared.request_model import RequestModel, string_as, without_nulls
from serve_app.api.shared.schema import CustomFormat, Name, TemplateOptions, TokenLimit, TopLogprobs
from serve_app.api.shared.translation import effort_thinks
from serve_app.conversation import JsonObject


class TextPart(RequestModel):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ImageUrl(RequestModel):
    url: str


class ImagePart(RequestModel):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, string_as(lambda url: {"url": url})]


class File(RequestModel):
    filename: str = ""
    file_data: str = ""


class FilePart(RequestModel):
    type: Literal["file"]
    file: File


class ThinkingPart(RequestModel):
    type: Literal["thinking", "reasoning", "redacted_thinking"]
    thought: Annotated[list[TextPart], strings_as_parts("text")] = Field(
        [], validation_alias=AliasChoices("thinking", "reasoning", "text")
    )


ContentPart = TextPart | ImagePart | FilePart | ThinkingPart | Other
Content = Annotated[list[Annotated[ContentPart, ByType()]], strings_as_parts("text")]


class Flattened(RequestModel):
    """OpenAI nests a tool's fields under its type. Other clients do not, so both forms become the flat one."""

    type: Literal["function", "custom"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        nested = value.get("function") or value.get("custom")
        if not isinstance(nested, dict):
            return value
        return value | without_nulls(nested)


class ReplayedCall(Flattened):
    id: str | None = None
    name: str
    arguments: str | JsonObject = ""
    input: str = ""


class GemmaToolResponse(RequestModel):
    name: str | None = None
    response: Any = ""


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "model", "tool", "function"]
    content: Content = []
    refusal: str = ""
    audio: JsonObject = {}
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[ReplayedCall] = []
    function_call: ReplayedCall | None = None
    tool_responses: list[GemmaToolResponse] = []
    tool_call_id: str | None = None
    name: str | None = None
    status: Any = None
    is_error: bool = False
    prefix: bool = False

    @model_validator(mode="before")
    @classmethod
    def _result_as_text(cls, value: Any) -> Any:
        match value:
            case {"role": "tool" | "function", "content": content} if content is not None:
                return value | {"content": result_content(content)}
        return value


class ChatTool(Flattened):
    name: Name
    description: str = ""
    parameters: JsonObject = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    input_examples: list[Any] = []
    format: CustomFormat = CustomFormat()

    @model_validator(mode="before")
    @classmethod
    def _flatten_grammar(cls, value: Any) -> Any:
        match value:
            case {"custom": {"format": {"type": "grammar", "grammar": dict(grammar)}} as custom}:
                flat_format = {"type": "grammar"} | grammar
                return value | {"custom": custom | {"format": flat_format}}
        return value


class NamedChoice(Flattened):
    name: Name


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice]


class AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _short_for_an_object(value: Any) -> Any:
    if isinstance(value, int):
        return {"enabled": bool(value)}
    if value in ("enabled", "disabled"):
        return {"type": value}
    if isinstance(value, str):
        return {"effort": value}
    return value


class ThinkingOptions(RequestModel):
    """Anthropic's `thinking`, OpenRouter's `reasoning` and Ollama's `think`."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    exclude: bool = False
    budget_tokens: int = Field(0, validation_alias=AliasChoices("budget_tokens", "max_tokens"))

    @property
    def switch(self) -> bool | None:
        if self.type is None:
            return self.enabled
        return effort_thinks(self.type)


Thinking = Annotated[ThinkingOptions, BeforeValidator(_short_for_an_object)]


class ChatPrompt(AnswerForm):
    """The fields that decide the prompt."""

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required", "any"] | AllowedChoice | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    reasoning_effort: str | None = None
    thinking: Thinking = ThinkingOptions()
    reasoning: Thinking = ThinkingOptions()
    think: Thinking = ThinkingOptions()
    continue_final_message: bool = False
    # Refused
    documents: list[Any] = []
    chat_template: str = ""
    mm_processor_kwargs: JsonObject = {}
    media_io_kwargs: JsonObject = {}

    @property
    def continues(self) -> bool:
        last = self.messages[-1]
        return self.continue_final_message or (last.prefix and last.role == "assistant")


class ChatRequest(ChatPrompt, ChoicesRequest):
    honoured = ("return_token_ids",)

    return_token_ids: bool = False
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True
    # Refused
    add_generation_prompt: bool = True
    echo: bool = False
    moderation: JsonObject = {}
    functions: list[Any] = []
    function_call: str | JsonObject = "auto"
    audio: JsonObject = {}
    web_search_options: JsonObject | None = None

    @property
    def shows_thoughts(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude
