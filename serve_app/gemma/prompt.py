"""Render a conversation as the token ids of a prompt. docs/text-format.md says where this departs from the template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from serve_app.conversation import Conversation, JsonObject, Part, Text, Thought, Tool, ToolCall, ToolResult
from serve_app.gemma.tool_schema import simplify
from serve_app.gemma.turns import Turn, arrange
from serve_app.gemma.values import write_value
from serve_app.gemma.vocabulary import Control, Piece, Vocabulary

OPEN_THOUGHT: list[Piece] = [Control.CHANNEL, "thought\n"]
_CLOSE_TURN: list[Piece] = [Control.END_TURN, "\n"]
_RECENT_BOUNDARIES = 2


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    # Lengths of prefixes that later requests are likely to share.
    branch_points: tuple[int, ...]
    opens_thought: bool


def render(conversation: Conversation, vocabulary: Vocabulary) -> Prompt:
    turns = arrange(conversation.messages, keep_thoughts=conversation.thinking)
    system = turns.pop(0).parts if turns and turns[0].role == "system" else []
    last = turns[-1] if turns and turns[-1].role == "model" and turns[-1].parts else None
    after_result = last is not None and isinstance(last.parts[-1], ToolResult)
    continued = last is not None and (after_result or conversation.continue_final_message)
    opens_thought = after_result and conversation.thinking

    sections = [[Control.BOS, *_system_turn(system, conversation)]]
    sections += [list(_turn(turn, leave_open=continued and turn is last)) for turn in turns]
    sections.append(OPEN_THOUGHT if opens_thought else [] if continued else [Control.TURN, "model\n"])

    tokens: list[int] = []
    ends = []
    for section in sections:
        tokens += vocabulary.encode(section)
        ends.append(len(tokens))
    # The system turn's end, the latest turns' ends, and the start of the generation prompt.
    points = {ends[0], *ends[-1 - _RECENT_BOUNDARIES : -1]} - {1}
    return Prompt(tokens, tuple(sorted(points)), opens_thought)


def _system_turn(parts: Sequence[Part], conversation: Conversation) -> Iterator[Piece]:
    if parts or conversation.tools or conversation.thinking:
        yield from (Control.TURN, "system\n")
        if conversation.thinking:
            yield from (Control.THINK, "\n")
        yield from write_parts([*parts, *conversation.tools])
        yield from _CLOSE_TURN


def _turn(turn: Turn, leave_open: bool) -> Iterator[Piece]:
    yield from (Control.TURN, f"{turn.role}\n")
    yield from write_parts(turn.parts, keep_ending=leave_open)
    if not leave_open:
        yield from _CLOSE_TURN


def write_parts(parts: Sequence[Part], keep_ending: bool = False) -> list[Piece]:
    """`keep_ending` leaves the last text's trailing space, which the model is about to continue."""
    runs = [list(run) for _, run in groupby(parts, key=type)]
    pieces: list[Piece] = []
    for run in runs:
        if isinstance(run[0], Text | Thought):
            text = "\n".join(part.text for part in run if isinstance(part, Text | Thought) and part.text)
            text = text.lstrip() if keep_ending and run is runs[-1] else text.strip()
            is_thought = isinstance(run[0], Thought) and text
            pieces += [*OPEN_THOUGHT, text, "\n", Control.END_CHANNEL] if is_thought else [text]
        else:
            pieces += [piece for part in run for piece in _structured(part)]
    return pieces


def _structured(part: Part) -> Iterator[Piece]:
    match part:
        case Tool(name=name):
            yield from (Control.TOOL, f"declaration:{name}", *write_value(_declaration(part)), Control.END_TOOL)
        case ToolCall(name=name, arguments=arguments):
            yield from (Control.CALL, f"call:{name}", *write_value(arguments), Control.END_CALL)
        case ToolResult(name=name):
            yield from (Control.RESULT, f"response:{name}", *write_value(_outcome(part)), Control.END_RESULT)


def _declaration(tool: Tool) -> JsonObject:
    parameters = {"parameters": {"type": "OBJECT"} | simplify(tool.parameters)} if tool.parameters else {}
    return {"description": tool.description, **parameters}


def _outcome(result: ToolResult) -> JsonObject:
    if result.is_error:
        return {"error": result.value}
    return result.value if isinstance(result.value, dict) else {"value": result.value}
