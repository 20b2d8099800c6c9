"""A Messages request."""

from typing import Annotated, Literal

from pydantic import Field

from serve_app.api.schema import Name, SampledRequest, Stops, TokenLimit, Wire, text_as_part
from serve_app.conversation import JsonObject


class TextBlock(Wire):
    type: Literal["text"]
    text: str


class Base64Source(Wire):
    type: Literal["base64"]
    media_type: str = ""
    data: str


class UrlSource(Wire):
    type: Literal["url"]
    url: str


class ImageBlock(Wire):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")


class DocumentSource(Wire):
    type: str
    media_type: str = ""
    data: str = ""
    content: Annotated[list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], text_as_part("text")] = []


class DocumentBlock(Wire):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResultBlock(Wire):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]


class ToolReference(Wire):
    type: Literal["tool_reference"]
    tool_name: str


Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ThinkingBlock(Wire):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Wire):
    type: Literal["tool_use", "server_tool_use"]
    id: str
    name: Name
    input: JsonObject = {}


class ToolResultBlock(Wire):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Shown | ToolReference, Field(discriminator="type")]], text_as_part("text")] = []
    is_error: bool = False


class WebSearchResult(Wire):
    url: str
    title: str = ""
    encrypted_content: str = ""


class WebSearchError(Wire):
    error_code: str


class WebSearchResultBlock(Wire):
    type: Literal["web_search_tool_result"]
    tool_use_id: str
    content: list[WebSearchResult] | WebSearchError


class MessagesTool(Wire):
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


class ChangedByName(Wire):
    type: Literal["tool_reference"]
    name: str


class ChangedByDefinition(Wire):
    type: Literal["tool_definition"]
    definition: MessagesTool


class ToolChangeBlock(Wire):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedByName | ChangedByDefinition = Field(discriminator="type")


class CompactionBlock(Wire):
    type: Literal["compaction"]
    content: str = ""


Block = (
    Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock | WebSearchResultBlock | ToolChangeBlock | CompactionBlock
)


class InputMessage(Wire):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[Block, Field(discriminator="type")]], text_as_part("text")]


class Thinking(Wire):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: TokenLimit | None = None
    display: str = "summarized"


class MessagesToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Wire):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Wire):
    format: OutputFormat | None = None


class CountRequest(Wire):
    """The fields that decide the prompt."""

    messages: list[InputMessage] = Field(min_length=1)
    system: Annotated[list[TextBlock], text_as_part("text")] = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its earlier name


class MessagesRequest(CountRequest, SampledRequest):
    max_tokens: int = Field(ge=0)  # 0 only warms the cache.
    stop_sequences: Stops = []
    # Refused
    mcp_servers: list[JsonObject] = []
