"""What a client asks for, in no protocol's terms."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from serve_app.jobs import Job, SamplingParams

JsonObject = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
OnIncomplete = Literal["finish", "fail"]
FREE_TEXT = "input"  # the one argument of a free-text tool


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class Text:
    text: str
    # Set if the text stands in for something that the model cannot be shown. If that thing is new in this turn, the
    # request is refused with this message.
    refusal: str | None = None


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: JsonObject
    id: str | None = field(default=None, compare=False)

    @classmethod
    def from_json(cls, name: str, arguments: str, id: str | None) -> "ToolCall":
        """A replayed call. Broken arguments stay as text: refusing them would fail every later turn."""
        try:
            parsed = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            parsed = arguments
        if not isinstance(parsed, dict):
            parsed = {"arguments": parsed}
        return cls(name, parsed, id)

    @property
    def json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)

    @property
    def free_text(self) -> str:
        """A free-text tool's input, even if the model gave its one argument another name."""
        if not self.arguments:
            return ""
        value = self.arguments.get(FREE_TEXT)
        if len(self.arguments) == 1:
            (value,) = self.arguments.values()
        if isinstance(value, str):
            return value
        return self.json


@dataclass(frozen=True)
class Image:
    url: str = field(repr=False)  # usually a data: URL


@dataclass(frozen=True, eq=False)
class Pdf:
    """It becomes text and images before the prompt is written."""

    name: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class ToolResult:
    value: Any  # usually text; any JSON value
    call_id: str | None = None
    name: str | None = None
    is_error: bool = False
    images: Sequence[Image] = ()
    pdfs: Sequence[Pdf] = ()
    answers_a_call: bool = True  # If not, a tool has spoken unasked.

    @classmethod
    def of_parts(cls, parts: Sequence[object], call_id: str | None, **fields: Any) -> "ToolResult":
        text = "\n".join(part.text for part in parts if isinstance(part, Text))
        images = [part for part in parts if isinstance(part, Image)]
        pdfs = [part for part in parts if isinstance(part, Pdf)]
        return cls(text, call_id, images=images, pdfs=pdfs, **fields)

    @property
    def text(self) -> str:
        if isinstance(self.value, str):
            return self.value
        return json.dumps(self.value, ensure_ascii=False)


@dataclass(frozen=True)
class TextGrammar:
    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: JsonObject = field(default_factory=dict)
    strict: bool = False
    input_grammar: TextGrammar | None = None  # of a free-text tool

    @classmethod
    def free_text(cls, name: str, description: str, grammar: TextGrammar | None) -> "Tool":
        """The model knows only functions, so such a tool is a function of one string."""
        argument = {"type": "string"}
        if grammar:
            argument["description"] = f"Must match this {grammar.syntax} grammar:\n{grammar.definition}"
        parameters = {"properties": {FREE_TEXT: argument}, "required": [FREE_TEXT]}
        return cls(name, description, parameters, strict=grammar is not None, input_grammar=grammar)


@dataclass(frozen=True)
class Withdrawal:
    """From here on the tool cannot be called."""

    name: str


Part = Text | Image | Pdf | Thought | ToolCall | ToolResult | Tool | Withdrawal


@dataclass(frozen=True)
class Message:
    """Thoughts and calls are the assistant's, results the tool's. A system message may declare or withdraw tools."""

    role: Role
    parts: Sequence[Part]


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # if only some tools may be called
    parallel: bool = True
    is_named: bool = False  # One call is forced, and `names` restricts no later one.

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        return cls("required", [name], parallel=False, is_named=True)


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    thinking: bool = False
    continue_final_message: bool = False
    tool_choice: ToolChoice = ToolChoice()
    answer_schema: JsonObject | None = None
    answer_grammar: TextGrammar | None = None
    preserves_thoughts: bool = False  # Thoughts that led to calls stay in the prompt after the user speaks again.

    @property
    def has_answer_form(self) -> bool:
        return self.answer_schema is not None or self.answer_grammar is not None

    @property
    def is_demanding(self) -> bool:
        """Whether the reply must have a given form or be a call, so that free text will not do."""
        return self.has_answer_form or self.tool_choice.mode == "required"

    @property
    def parts(self) -> list[Part]:
        return [part for message in self.messages for part in message.parts]

    @property
    def declared_tools(self) -> list[Tool]:
        """The request's own tools, and those that its messages declare."""
        return [*self.tools, *(part for part in self.parts if isinstance(part, Tool))]

    @property
    def callable_tools(self) -> list[Tool]:
        tools: dict[str, Tool] = {}
        for part in (*self.tools, *self.parts):
            if isinstance(part, Tool):
                tools[part.name] = part
            elif isinstance(part, Withdrawal):
                tools.pop(part.name, None)
        if self.tool_choice.mode == "none":
            return []
        if self.tool_choice.names is None:
            return list(tools.values())
        allowed = set(self.tool_choice.names)
        return [tool for name, tool in tools.items() if name in allowed]

    @property
    def images(self) -> list[Image]:
        images: list[Image] = []
        for part in self.parts:
            if isinstance(part, Image):
                images.append(part)
            elif isinstance(part, ToolResult):
                images += part.images
        return images

    @property
    def pdfs(self) -> list[Pdf]:
        pdfs: list[Pdf] = []
        for part in self.parts:
            if isinstance(part, Pdf):
                pdfs.append(part)
            elif isinstance(part, ToolResult):
                pdfs += part.pdfs
        return pdfs


@dataclass(frozen=True)
class WebSearch:
    """The client offers the model the server's own search."""

    max_uses: int | None = None
    allowed_domains: Sequence[str] = ()
    blocked_domains: Sequence[str] = ()


@dataclass(frozen=True)
class Options:
    """How to generate the reply. The engine gets `sampling`, and the rest is for the ingress."""

    max_tokens: int | None = None
    stop: Sequence[str] = ()
    sampling: SamplingParams = field(default_factory=SamplingParams)
    thinking_budget: int | None = None
    truncate: bool = False  # drop the oldest turns of a conversation that does not fit
    longest_prompt: int | None = None  # in tokens. A longer one is refused.
    web_search: WebSearch | None = None
    model: str = ""  # as the client named it
    prediction: str = ""
    lists_every_token: bool = False  # with any scores, and not only those of the answer's text
    echoes_scores: bool = False  # of the prompt's tokens, before the reply's
    on_incomplete: OnIncomplete | None = None
    streams: bool = False  # If not, the client has seen nothing until the reply is whole.


@dataclass(frozen=True)
class Caller:
    owner: str = ""  # stands for the API key
    session: str | None = None  # the client's own name for the conversation
    request_id: str = ""
    user: str = ""
    priority: int = 0
    adapter: str | None = None  # the key of the version that the whole reply uses

    def as_own(self, job: Job) -> Job:
        return replace(
            job,
            owner=self.owner,
            request_id=self.request_id,
            user=self.user,
            priority=self.priority,
            adapter=self.adapter,
        )
