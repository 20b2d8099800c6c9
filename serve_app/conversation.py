"""What a client asks for, in no protocol's terms."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from serve_app.blocks import Sampling

JsonObject = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class Text:
    text: str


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
        return cls(name, parsed if isinstance(parsed, dict) else {"arguments": parsed}, id)


@dataclass(frozen=True)
class ToolResult:
    value: Any  # usually text; any JSON value
    call_id: str | None = None
    name: str | None = None
    is_error: bool = False


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: JsonObject = field(default_factory=dict)


Part = Text | Thought | ToolCall | ToolResult | Tool


@dataclass(frozen=True)
class Message:
    """Thoughts and calls are the assistant's, results the tool's. A system message may declare tools."""

    role: Role
    parts: Sequence[Part]


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    thinking: bool = False
    continue_final_message: bool = False

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools declared at the start and those declared along the way."""
        later = [part for message in self.messages for part in message.parts if isinstance(part, Tool)]
        return [*self.tools, *later]


@dataclass(frozen=True)
class Options:
    """How to generate the reply."""

    max_tokens: int | None = None
    stop: Sequence[str] = ()
    parallel_calls: bool = True
    sampling: Sampling = field(default_factory=Sampling)
