"""A Responses request."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from serve_app.api.shared.by_type import ByType, Other, strings_as_parts
from serve_app.api.shared.request_model import RequestModel, string_as
from serve_app.api.shared.schema import (
    CustomFormat,
    Name,
    SampledRequest,
    Stops,
    TemplateOptions,
    TokenLimit,
    TopLogprobs,
)
from serve_app.conversation import JsonObject


class InputText(RequestModel):
    type: Literal["input_text", "output_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class InputImage(RequestModel):
    type: Literal["input_image"]
    image_url: str | None = None
    file_id: str | None = None
    detail: str = "auto"


class InputFile(RequestModel):
    type: Literal["input_file"]
    filename: str = ""
    file_data: str = ""


class EncryptedContent(RequestModel):
    type: Literal["encrypted_content"]
    encrypted_content: str


ContentPart = InputText | InputImage | InputFile | EncryptedContent | Other
Content = Annotated[list[Annotated[ContentPart, ByType()]], strings_as_parts("input_text")]


class Filters(RequestModel):
    allowed_domains: list[str] = []
    blocked_domains: list[str] = []


class ResponsesTool(RequestModel):
    """Any type is read, so that hosted tools can be left out by name."""

    type: str
    name: Name | None = None
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False
    format: CustomFormat = CustomFormat()
    tools: list["ResponsesTool"] = []
    filters: Filters = Filters()


class Chosen(RequestModel):
    """Names a tool, or some tools."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["Chosen"] = []


class Reasoning(RequestModel):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        None, validation_alias=AliasChoices("summary", "generate_summary")
    )

    @property
    def wants_summary(self) -> bool:
        return self.summary not in (None, "none")


class TextFormat(RequestModel):
    model_config = RequestModel.model_config | {"serialize_by_alias": True}  # so that a stored item reads back

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    strict: bool = False
    schema_: JsonObject | None = Field(None, alias="schema")


class TextOptions(RequestModel):
    format: TextFormat = TextFormat()


class Item(RequestModel):
    id: str | None = None


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content = []
    phase: str | None = None


class AgentMessageItem(Item):
    type: Literal["agent_message"]
    author: str = ""
    recipient: str = ""
    content: Content = []


class ReasoningText(RequestModel):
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
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class OutputItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Content = []
    status: str = "completed"


class Found(RequestModel):
    url: str = Field("", validation_alias=AliasChoices("url", "source_website_url"))
    title: str = Field("", validation_alias=AliasChoices("title", "caption"))
    snippet: str = ""


class SearchAction(RequestModel):
    query: str = ""
    queries: list[str] = []
    sources: list[Found] = []


class SearchItem(Item):
    type: Literal["web_search_call"]
    status: str = "completed"
    action: SearchAction = SearchAction()
    results: list[Found] = []


class ToolsItem(Item):
    type: Literal["additional_tools", "tool_search_output"]
    tools: list[ResponsesTool] = []


class ToolEntry(RequestModel):
    definition: ResponsesTool | None = None
    reference: Chosen | None = None


class ToolUpdate(RequestModel):
    add: list[ToolEntry] = []
    remove: list[Chosen] = []
    replace: list[ToolEntry] | None = None


class UpdateItem(Item):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()
    text: TextOptions | None = None
    tools: ToolUpdate = ToolUpdate()


class OtherItem(Item, Other):
    model_config = Other.model_config


class ReferenceItem(RequestModel):
    type: Literal["item_reference"]
    id: str


def with_type(item: Any) -> Any:
    """A client may leave out the type of a message or of a reference."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    if "id" in item and "role" not in item:
        return item | {"type": "item_reference"}
    return item | {"type": "message"}


def _type_of(item: JsonObject) -> Any:
    match item:
        case {"type": "web_search_call", "action": {"type": str(action)}} if action != "search":
            return "hosted"  # This server only searches, so opening a page is another server's tool.
    return item["type"]


InputItem = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | OutputItem
    | SearchItem
    | ToolsItem
    | UpdateItem
    | ReferenceItem
    | OtherItem
)
Items = Annotated[
    list[Annotated[InputItem, ByType(_type_of), BeforeValidator(with_type)]],
    string_as(lambda text: [{"role": "user", "content": text}]),
]


class History(RequestModel):
    """A request's input, with all that it refers to."""

    input: Items


class CacheOptions(RequestModel):
    prewarm: bool = False


class MultiAgent(RequestModel):
    enabled: bool = False


class InputTokensRequest(RequestModel):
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
    previous_input_messages: list[Any] = []


MetadataKey = Annotated[str, Field(max_length=64)]
MetadataValue = Annotated[str, Field(max_length=512)]


class ResponsesRequest(InputTokensRequest, SampledRequest):
    max_output_tokens: TokenLimit | None = None
    max_tool_calls: int | None = Field(None, ge=0)
    top_logprobs: TopLogprobs = 0
    include: list[str] = []
    store: bool = True
    metadata: dict[MetadataKey, MetadataValue] = Field({}, max_length=16)
    prompt_cache_options: CacheOptions = CacheOptions()
    stop: Stops = []
    safety_identifier: str | None = None
    user: str | None = None
    # Refused
    background: bool = False
    moderation: JsonObject = {}
    multi_agent: MultiAgent = MultiAgent()
    logit_bias: JsonObject = {}
    structured_outputs: JsonObject = {}
