"""A Responses request."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from serve_app.api.schema import (
    CustomFormat,
    Name,
    SampledRequest,
    TemplateOptions,
    TokenLimit,
    TopLogprobs,
    Wire,
    string_as,
    text_as_part,
)
from serve_app.conversation import JsonObject


class InputText(Wire):
    type: Literal["input_text", "output_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class InputImage(Wire):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


class InputFile(Wire):
    type: Literal["input_file"]
    filename: str = ""
    file_data: str = ""


ContentPart = InputText | InputImage | InputFile
Content = Annotated[list[Annotated[ContentPart, Field(discriminator="type")]], text_as_part("input_text")]


class Filters(Wire):
    allowed_domains: list[str] = []
    blocked_domains: list[str] = []


class ResponsesTool(Wire):
    """Any type is read, so that hosted tools can be left out by name."""

    type: str
    name: Name | None = None
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False
    format: CustomFormat = CustomFormat()
    tools: list["ResponsesTool"] = []
    filters: Filters = Filters()


class Item(Wire):
    id: str | None = None


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content = []
    phase: str | None = None


class ReasoningText(Wire):
    type: str = "reasoning_text"
    text: str = ""


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: list[ReasoningText] = []
    content: list[ReasoningText] = []
    encrypted_content: str = ""


class CallItem(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: Name
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class OutputItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content = []
    status: str = "completed"


class Found(Wire):
    url: str = ""
    title: str = ""
    snippet: str = ""


class SearchAction(Wire):
    query: str = ""
    queries: list[str] = []
    sources: list[Found] = []


class SearchItem(Item):
    type: Literal["web_search_call"]
    status: str = "completed"
    action: SearchAction = SearchAction()
    results: list[Found] = []


class ToolsItem(Item):
    type: Literal["additional_tools", "tool_search_call", "tool_search_output"]
    tools: list[ResponsesTool] = []


class ReferenceItem(Wire):
    type: Literal["item_reference"]
    id: str


def with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}
    return item


InputItem = MessageItem | ReasoningItem | CallItem | OutputItem | SearchItem | ToolsItem | ReferenceItem
Items = Annotated[
    list[Annotated[InputItem, Field(discriminator="type"), BeforeValidator(with_type)]],
    string_as(lambda text: [{"role": "user", "content": text}]),
]


class Context(Wire):
    """A request's input, with all that it refers to."""

    input: Items


class Chosen(Wire):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["Chosen"] = []


class Reasoning(Wire):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class TextFormat(Wire):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    strict: bool = False
    schema_: JsonObject | None = Field(None, alias="schema")


class TextOptions(Wire):
    format: TextFormat = TextFormat()


class InputTokensRequest(Wire):
    """The fields that decide the prompt."""

    input: Items = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | Chosen = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    # Refused
    conversation: str | JsonObject | None = None
    prompt: JsonObject | None = None


class ResponsesRequest(InputTokensRequest, SampledRequest):
    max_output_tokens: TokenLimit | None = None
    max_tool_calls: int | None = Field(None, ge=0)
    top_logprobs: TopLogprobs = 0
    include: list[str] = []
    store: bool = True
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    # Refused
    background: bool = False
