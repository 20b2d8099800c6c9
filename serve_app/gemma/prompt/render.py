"""Render a conversation as the token ids of a prompt. docs/text-format.md says where this departs from the template."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

from serve_app.conversation import (
    Conversation,
    Image,
    JsonObject,
    Part,
    Text,
    Thought,
    Tool,
    ToolCall,
    ToolResult,
    Withdrawal,
)
from serve_app.gemma.prompt.tool_schema import simplify
from serve_app.gemma.prompt.turns import Turn, arrange
from serve_app.gemma.prompt.values import write_value
from serve_app.gemma.vocabulary import Control, Piece, Vocabulary
from serve_app.jobs import DecodedImage, PlacedImage

OPEN_THOUGHT: list[Piece] = [Control.CHANNEL, "thought\n"]
_CLOSE_TURN: list[Piece] = [Control.END_TURN, "\n"]
_RECENT_BOUNDARIES = 2


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    # Lengths of prefixes that later requests are likely to share.
    branch_points: tuple[int, ...] = ()
    opens_thought: bool = False
    images: tuple[PlacedImage, ...] = ()
    opening_length: int | None = None  # up to the first user turn's end: the same in every turn of a conversation


def render(
    conversation: Conversation,
    vocabulary: Vocabulary,
    images: Mapping[Image, DecodedImage] = {},
    image_margins: bool = True,
    most: int | None = None,
) -> Prompt:
    """A prompt far beyond `most` tokens is refused before all of it has been tokenised."""
    turns = arrange(conversation)
    system: list[Part] = []
    if turns and turns[0].role == "system":
        system = turns.pop(0).parts
    continued = _turn_to_continue(turns, conversation)
    after_result = continued is not None and isinstance(continued.parts[-1], ToolResult)
    opens_thought = after_result and conversation.thinking

    sections: list[Sequence[Piece | Image]] = [[Control.BOS, *_system_turn(system, conversation)]]
    sections += [list(_turn(turn, leave_open=turn is continued)) for turn in turns]
    if opens_thought:
        sections.append(OPEN_THOUGHT)
    elif continued:
        sections.append([])
    else:
        sections.append([Control.TURN, "model\n"])

    if most is not None:
        vocabulary.refuse_beyond(most, chain.from_iterable(sections))
    prompt, ends = encode_sections(sections, vocabulary, images, image_margins)
    # Later requests are likely to branch off after the system turn, or after one of the latest turns.
    points = {ends[0], *ends[:-1][-_RECENT_BOUNDARIES:]}
    points.discard(1)  # That prefix is only the BOS token.
    return replace(prompt, branch_points=tuple(sorted(points)), opens_thought=opens_thought, opening_length=ends[1])


def _turn_to_continue(turns: list[Turn], conversation: Conversation) -> Turn | None:
    """The model's own last turn, if the reply goes on with it: after a tool's result, or because the client asks."""
    if not turns or turns[-1].role != "model" or not turns[-1].parts:
        return None
    last = turns[-1]
    if isinstance(last.parts[-1], ToolResult) or conversation.continue_final_message:
        return last
    return None


def encode_sections(
    sections: Sequence[Sequence[Piece | Image]],
    vocabulary: Vocabulary,
    images: Mapping[Image, DecodedImage],
    image_margins: bool,
) -> tuple[Prompt, list[int]]:
    """The prompt, and where each section ends in it."""
    # Google's code inserts a blank line as a token, so it never merges with a line break beside it.
    margin = vocabulary.encode(["\n\n"]) if images and image_margins else []
    tokens: list[int] = []
    ends = []
    for section in sections:
        tokens += vocabulary.encode(_with_placeholders(section, images, margin))
        ends.append(len(tokens))
    shown = [images[piece] for piece in chain.from_iterable(sections) if isinstance(piece, Image)]
    opener = vocabulary.id(Control.IMAGE)
    starts = [index + 1 for index, token in enumerate(tokens) if token == opener]
    return Prompt(tokens, images=tuple(map(PlacedImage, starts, shown))), ends


def _with_placeholders(
    section: Sequence[Piece | Image], images: Mapping[Image, DecodedImage], margin: list[int]
) -> Iterator[Piece | int]:
    for piece in section:
        if isinstance(piece, Image):
            yield from margin
            yield Control.IMAGE
            yield from [Control.IMAGE_PLACE] * images[piece].token_count
            yield Control.END_IMAGE
            yield from margin
        else:
            yield piece


def _system_turn(parts: Sequence[Part], conversation: Conversation) -> Iterator[Piece | Image]:
    if conversation.answer_schema is not None:
        schema = json.dumps(conversation.answer_schema, ensure_ascii=False)
        parts = [*parts, Text(f"Give your answer as JSON alone, with no code fence. Its JSON Schema is:\n{schema}")]
    elif grammar := conversation.answer_grammar:
        parts = [*parts, Text(f"Your whole answer must match this {grammar.syntax} grammar:\n{grammar.definition}")]
    parts = [*parts, *conversation.tools]
    if conversation.tool_choice.mode == "none":
        parts = [part for part in parts if not isinstance(part, Tool)]
    if parts or conversation.thinking:
        yield from (Control.TURN, "system\n")
        if conversation.thinking:
            yield from (Control.THINK, "\n")
        yield from write_parts(parts)
        yield from _CLOSE_TURN


def _turn(turn: Turn, leave_open: bool) -> Iterator[Piece | Image]:
    yield from (Control.TURN, f"{turn.role}\n")
    yield from write_parts(turn.parts, keep_ending=leave_open)
    if not leave_open:
        yield from _CLOSE_TURN


def write_parts(parts: Sequence[Part], keep_ending: bool = False) -> list[Piece | Image]:
    """`keep_ending` leaves the last text's trailing space, which the model is about to continue."""
    runs = [list(run) for _, run in groupby(parts, key=type)]
    pieces: list[Piece | Image] = []
    for run in runs:
        if not isinstance(run[0], Text | Thought):
            for part in run:
                pieces += _structured(part)
            continue
        text = "\n".join(part.text for part in run if isinstance(part, Text | Thought) and part.text).lstrip()
        if not (keep_ending and run is runs[-1]):
            text = text.rstrip()
        if text and isinstance(run[0], Thought):
            pieces += [*OPEN_THOUGHT, text, "\n", Control.END_CHANNEL]
        else:
            pieces.append(text)
    return pieces


def _structured(part: Part) -> Iterator[Piece | Image]:
    match part:
        case Tool(name=name):
            yield from (Control.TOOL, f"declaration:{name}", *write_value(_declaration(part)), Control.END_TOOL)
        case ToolCall(name=name, arguments=arguments):
            yield from (Control.CALL, f"call:{name}", *write_value(arguments), Control.END_CALL)
        case ToolResult(name=name):
            yield from (Control.RESULT, f"response:{name}", *write_value(_outcome(part)), Control.END_RESULT)
            yield from part.images
        case Withdrawal(name=name):
            yield f"\nThe tool {name} is no longer available.\n"
        case Image():
            yield part


def _declaration(tool: Tool) -> JsonObject:
    declaration: JsonObject = {"description": tool.description}
    if tool.parameters:
        declaration["parameters"] = {"type": "OBJECT"} | simplify(tool.parameters)
    return declaration


def _outcome(result: ToolResult) -> JsonObject:
    if result.is_error:
        return {"error": result.value}
    if isinstance(result.value, dict):
        return result.value
    return {"value": result.value}
