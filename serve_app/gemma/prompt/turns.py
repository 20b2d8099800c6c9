"""Arrange a conversation's messages into the turns that the model was trained on."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from typing import Literal

from serve_app.conversation import Conversation, Message, Part, Text, Thought, ToolCall, ToolResult

Role = Literal["system", "user", "model"]
_ROLES: dict[str, Role] = {"system": "system", "assistant": "model", "tool": "model"}  # Any other is the user.
_TAGGED_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


@dataclass
class Turn:
    role: Role
    parts: list[Part]


def arrange(conversation: Conversation) -> list[Turn]:
    """One model turn spans a whole tool loop: each run of calls is followed by its results, in the calls' order."""
    turns: list[Turn] = []
    messages = _with_results_after_calls(list(map(_with_tagged_thought, conversation.messages)))
    for message in _without_old_thoughts(messages, conversation):
        role = _ROLES.get(message.role, "user")
        if _joins_last_turn(role, turns):
            turns[-1].parts += message.parts
        else:
            turns.append(Turn(role, list(message.parts)))
    return turns


def _joins_last_turn(role: Role, turns: list[Turn]) -> bool:
    """The model's messages share a turn, and so do the system messages at the very start."""
    if not turns or turns[-1].role != role:
        return False
    return role == "model" or (role == "system" and len(turns) == 1)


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
    if message.role != "assistant":
        return message
    parts = list(message.parts)
    thoughts = list(takewhile(lambda part: isinstance(part, Thought), parts))
    if len(thoughts) == len(parts):
        return message
    first, *rest = parts[len(thoughts) :]
    if not isinstance(first, Text):
        return message
    tagged = _TAGGED_THOUGHT.match(first.text)
    if not tagged:
        return message
    if not thoughts:
        thoughts.append(Thought(tagged[1]))
    answer = first.text[tagged.end() :]
    if answer:
        rest.insert(0, Text(answer))
    return Message("assistant", [*thoughts, *rest])


@dataclass
class _Exchange:
    call: ToolCall
    result: ToolResult | None = None


class _OpenCalls:
    """Finds a result's call by its id, or else by its name. A result with neither answers the latest calls in order."""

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
    for message in chain.from_iterable(map(_split_after_results, messages)):
        said = [part for part in message.parts if not isinstance(part, ToolResult)]
        if message.role != "tool":
            ordered.append(Message(message.role, said))
        exchanges = [_Exchange(part) for part in said if isinstance(part, ToolCall)]
        if exchanges:  # They keep a place for the results, which may come in any later message.
            open_calls.add(exchanges)
            ordered.append(exchanges)
        for part in message.parts:
            if isinstance(part, ToolResult) and not open_calls.answer(part):
                ordered.append(_as_user_message(part))
    return [_as_message(item) for item in ordered]


def _as_message(item: Message | list[_Exchange]) -> Message:
    if isinstance(item, Message):
        return item
    return Message("tool", [each.result for each in item if each.result])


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
    if result.is_error:
        heading += " (an error)"
    return Message("user", [Text(f"{heading}:\n{result.text}"), *result.images])
