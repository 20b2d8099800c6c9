"""Arrange a conversation's messages into the turns that the model was trained on."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from serve_app.conversation import Conversation, Message, Part, Text, Thought, ToolCall, ToolResult

_TAGGED_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


@dataclass
class Turn:
    role: Literal["system", "user", "model"]
    parts: list[Part]


def arrange(conversation: Conversation) -> list[Turn]:
    """One model turn spans a whole tool loop: each run of calls is followed by its results, in the calls' order."""
    turns: list[Turn] = []
    messages = _with_results_after_calls(list(map(_with_tagged_thought, conversation.messages)))
    for message in _without_old_thoughts(messages, conversation):
        role: Literal["system", "user", "model"]
        role = "model" if message.role in ("assistant", "tool") else "system" if message.role == "system" else "user"
        continues = turns and turns[-1].role == role and (role == "model" or (role == "system" and len(turns) == 1))
        if continues:
            turns[-1].parts += message.parts
        else:
            turns.append(Turn(role, list(message.parts)))
    return turns


def _without_old_thoughts(messages: Sequence[Message], conversation: Conversation) -> Iterator[Message]:
    """The model keeps its thoughts only until the user speaks again."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        is_current = conversation.thinking and index >= last_user
        is_preserved = conversation.preserves_thoughts and any(isinstance(part, ToolCall) for part in message.parts)
        if is_current or is_preserved:
            yield message
        else:
            yield Message(message.role, [part for part in message.parts if not isinstance(part, Thought)])


def _with_tagged_thought(message: Message) -> Message:
    """Some clients replay a thought as a `<think>` block before the answer. The model would learn to write the tags."""
    parts = list(message.parts)
    at = next((index for index, part in enumerate(parts) if not isinstance(part, Thought)), 0)
    first = parts[at] if parts and message.role == "assistant" else None
    if isinstance(first, Text) and (tagged := _TAGGED_THOUGHT.match(first.text)):
        thoughts = parts[:at] or [Thought(tagged[1])]
        answer = first.text[tagged.end() :]
        return Message("assistant", [*thoughts, *([Text(answer)] if answer else []), *parts[at + 1 :]])
    return message


@dataclass
class _Exchange:
    call: ToolCall
    result: ToolResult | None = None


class _OpenCalls:
    """Finds a result's call: by id; else among the latest calls by name, or in order if it has neither."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str | None], deque[_Exchange]] = {}

    def add(self, exchanges: list[_Exchange]) -> None:
        latest: dict[tuple[str, str | None], deque[_Exchange]] = defaultdict(deque)
        for exchange in exchanges:
            for key in (("id", exchange.call.id), ("name", exchange.call.name), ("any", None)):
                latest[key].append(exchange)
        self._waiting |= latest  # Some clients reuse ids from turn to turn, so the latest wins.

    def answer(self, result: ToolResult) -> bool:
        if not result.answers_a_call:
            return False
        keys: list[tuple[str, str | None]] = [("id", result.call_id), ("name", result.name)]
        keys = [(kind, value) for kind, value in keys if value]
        for key in keys or [("any", None)]:
            queue = self._waiting.get(key)
            while queue:
                exchange = queue.popleft()
                if exchange.result is None:
                    exchange.result = replace(result, name=exchange.call.name)
                    return True
        return False


def _with_results_after_calls(messages: Sequence[Message]) -> list[Message]:
    open_calls = _OpenCalls()
    ordered: list[Message | list[_Exchange]] = []
    for message in (piece for whole in messages for piece in _split_after_results(whole)):
        said = [part for part in message.parts if not isinstance(part, ToolResult)]
        if message.role != "tool":
            ordered.append(Message(message.role, said))
        if exchanges := [_Exchange(part) for part in said if isinstance(part, ToolCall)]:
            open_calls.add(exchanges)
            ordered.append(exchanges)
        for part in message.parts:
            if isinstance(part, ToolResult) and not open_calls.answer(part):
                ordered.append(_as_user_message(part))
    return [
        item if isinstance(item, Message) else Message("tool", [each.result for each in item if each.result])
        for item in ordered
    ]


def _split_after_results(message: Message) -> list[Message]:
    """An assistant message may hold its own results, and go on after them."""
    pieces: list[list[Part]] = [[]]
    for part in message.parts:
        if pieces[-1] and isinstance(pieces[-1][-1], ToolResult) and not isinstance(part, ToolResult):
            pieces.append([])
        pieces[-1].append(part)
    return [Message(message.role, parts) for parts in pieces]


def _as_user_message(result: ToolResult) -> Message:
    heading = f"Result of {result.name}" if result.name else "Tool result"
    outcome = " (an error)" if result.is_error else ""
    return Message("user", [Text(f"{heading}{outcome}:\n{result.text}"), *result.images])
