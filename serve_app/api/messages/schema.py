"""A Messages request."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from serve_app.api.shared.by_type import ByType, Other, strings_as_parts
from serve_app.api.shared.request_model import RequestModel
from serve_app.api.shared.schema import Name, SampledRequest, Stops, TemplateOptions, TokenLimit
from serve_app.conversation import JsonObject


class TextBlock(RequestModel):
    type: Literal["text"]
    text: str


class Base64Source(RequestModel):
    type: Literal["base64"]
    media_type: str = ""
    data: str


class UrlSource(RequestModel):
    type: Literal["url"]
    url: str


class ImageBlock(RequestModel):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource | Other, ByType()]


class DocumentSource(RequestModel):
    type: str
    media_type: str = ""
    data: str = ""
    content: Annotated[list[Annotated[TextBlock | ImageBlock | Other, ByType()]], strings_as_parts("text")] = []


class DocumentBlock(RequestModel):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResultBlock(RequestModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]


class ToolReference(RequestModel):
    type: Literal["tool_reference"]
    tool_name: str


Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | Other


class ThinkingBlock(RequestModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(RequestModel):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    server_name: str = ""
    input: JsonObject = {}


class ToolResultBlock(RequestModel):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Shown | ToolReference, ByType()]], strings_as_parts("text")] = []
    is_error: bool = False
    status: str = "completed"


class WebSearchResult(RequestModel):
    url: str
    title: str = ""
    encrypted_content: str = ""


class WebSearchError(RequestModel):
    error_code: str


class WebSearchResultBlock(RequestModel):
    type: Literal["web_search_tool_result"]
    tool_use_id: str
    content: list[WebSearchResult] | WebSearchError


class MessagesTool(RequestModel):
    type: str = "custom"
    name: Name | None = None
    description: str = ""
    input_schema: JsonObject = {}
    input_examples: list[JsonObject] = []
    strict: bool = False
    defer_loading: bool = False
    max_uses: int | None = Field(None, ge=0)
    allowed_domains: list[str] = []
    blocked_domains: list[str] = []


class ChangedByName(RequestModel):
    type: Literal["tool_reference"]
    name: str


class ChangedByDefinition(RequestModel):
    type: Literal["tool_definition"]
    definition: MessagesTool


class ToolChangeBlock(RequestModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ChangedByName | ChangedByDefinition | Other, ByType()]


class CompactionBlock(RequestModel):
    type: Literal["compaction"]
    content: str = ""
    tool_changes: list[ToolChangeBlock] = []


Block = (
    Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock | WebSearchResultBlock | ToolChangeBlock | CompactionBlock
)


class InputMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[Block, ByType()]], strings_as_parts("text")] = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: JsonObject = {}

    @model_validator(mode="after")
    def _fits_its_role(self) -> "InputMessage":
        has_options = self.role == "system" and any(value is not None for value in self.output_config.values())
        if "content" not in self.model_fields_set and not has_options:
            raise ValueError("content is required, except in a system message that has an output_config.")
        if self.clear_at != "never" and self.role != "system":
            raise ValueError("only a system message may have clear_at.")
        return self


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: TokenLimit | None = None
    display: str = "summarized"


class MessagesToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(RequestModel):
    format: OutputFormat | None = None


class Thread(RequestModel):
    type: str = "create"


class Resumption(RequestModel):
    token: str = ""


class CountRequest(RequestModel):
    """The fields that decide the prompt."""

    messages: list[InputMessage] = Field(min_length=1)
    system: Annotated[list[TextBlock], strings_as_parts("text")] = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its earlier name
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    # Refused, if they refer to what another server holds
    thread: Thread = Thread()
    resumption: Resumption = Resumption()


class MessagesRequest(CountRequest, SampledRequest):
    max_tokens: int = Field(ge=0)  # 0 only warms the cache.
    stop_sequences: Stops = []
    # Refused
    mcp_servers: list[JsonObject] = []
    compaction: JsonObject | None = None
