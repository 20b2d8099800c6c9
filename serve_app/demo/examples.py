"""Turn lessons and exercises into the tokens that the demo is trained on."""

from collections.abc import Iterator, Mapping
from random import Random
from typing import Any, Literal, NamedTuple

from serve_app.conversation import Part, ToolCall
from serve_app.demo.exercises import draw_decision, draw_gap
from serve_app.demo.lessons import Lesson, draw_follow_up, draw_lesson, draw_weighted, split_json
from serve_app.demo.shape import CANVAS
from serve_app.gemma.prompt.decisions import question_section, state_section
from serve_app.gemma.prompt.render import OPEN_THOUGHT, Prompt, encode_sections, render, write_parts
from serve_app.gemma.vocabulary import Control, Vocabulary

Kind = Literal["lesson", "json", "decision", "gap", "follow-up", "untidy follow-up"]

# The share of a canvas that is noise is drawn between 0 and this scale, and capped at 1.
_NOISE_SCALE = 3  # Most canvases are pure noise: with the answer in sight, it never learns to read a prompt.
_SCENE_NOISE_SCALE = 1.1  # Where many replies are right, it must learn to go by the tokens that it has already kept.
_FORCED_CALL = 0.4  # how often a call is started for the model


class Example(NamedTuple):
    context: list[int]
    block: list[int]  # what a canvas after the context should become
    continuation: list[int]  # what causal decoding should write there
    is_decision: bool = False
    is_scene: bool = False
    replied: tuple[int, ...] = ()  # the places in the context whose tokens the model itself would have written

    @classmethod
    def of(cls, prompt: list[int], reply: list[int], start: int = 0) -> "Example":
        block = reply[start : start + CANVAS]
        return cls(prompt + reply[:start], block, block)

    @property
    def noise_scale(self) -> float:
        return _SCENE_NOISE_SCALE if self.is_scene else _NOISE_SCALE


def draw_example(vocabulary: Vocabulary, random: Random, cluttered: bool, mix: Mapping[Kind, int]) -> Example:
    match draw_weighted(random, mix):
        case "lesson":
            return _lesson_example(draw_lesson(random, cluttered), vocabulary, random)
        case "follow-up":
            return _follow_up_example(draw_follow_up(random, untidy=False), vocabulary, random)
        case "untidy follow-up":
            return _follow_up_example(draw_follow_up(random, untidy=True), vocabulary, random)
        case "json":
            return _json_example(draw_lesson(random, cluttered), vocabulary, random)
        case "decision":
            return _decision_example(vocabulary, random)
        case "gap":
            return _gap_example(vocabulary, random)


def _lesson_example(lesson: Lesson, vocabulary: Vocabulary, random: Random) -> Example:
    prompt = render(lesson.conversation, vocabulary)
    ending = Control.RESULT if isinstance(lesson.reply[-1], ToolCall) else Control.END_TURN
    reply = vocabulary.encode([*_pieces_after(prompt, lesson.reply), ending])
    block_start = random.randrange(0, len(reply), CANVAS)
    draft_start = random.randrange(len(reply))  # A canvas that drafts for causal decoding may start anywhere.
    start = random.choices([0, block_start, draft_start], weights=[2, 6, 2])[0]
    if isinstance(lesson.reply[0], ToolCall) and random.random() < _FORCED_CALL:
        opening = random.choice(["call:", "call:get_weather{", "call:get_weather{"])
        start = len(vocabulary.encode([Control.CALL, opening]))
    return Example.of(prompt.tokens, reply, start)._replace(is_scene=lesson.is_scene)


def _follow_up_example(lesson: Lesson, vocabulary: Vocabulary, random: Random) -> Example:
    example = _lesson_example(lesson, vocabulary, random)
    return example._replace(replied=tuple(_places_of_replies(example.context, vocabulary)))


def _json_example(lesson: Lesson, vocabulary: Vocabulary, random: Random) -> Example:
    """It is too small to fill a canvas with JSON, so it learns to stop and leave the rest to the grammar."""
    prompt = render(lesson.conversation, vocabulary)
    thought = _pieces_after(prompt, lesson.reply[:-1])
    begun, rest = split_json(random)
    context = prompt.tokens + vocabulary.encode([*thought, begun])
    stop = vocabulary.id(Control.END_TURN)
    continuation = [*vocabulary.encode([rest]), stop]
    return Example(context, [stop], continuation[:CANVAS])


def _decision_example(vocabulary: Vocabulary, random: Random) -> Example:
    state, question, label = draw_decision(random)
    sections = [state_section([state]), question_section(question)]
    prompt, _ = encode_sections(sections, vocabulary, images={}, image_margins=True)
    reply = vocabulary.encode([label, Control.END_TURN])
    return Example.of(prompt.tokens, reply)._replace(is_decision=True)


def _gap_example(vocabulary: Vocabulary, random: Random) -> Example:
    gap, middle = draw_gap(random)
    prompt = render(gap.conversation, vocabulary)
    return Example.of(prompt.tokens, vocabulary.encode([middle, Control.END_TURN]))


def _places_of_replies(context: list[int], vocabulary: Vocabulary) -> Iterator[int]:
    """Leaves out each reply's first token, which depends on tools and thinking that may have changed since."""
    opening = vocabulary.encode([Control.TURN, "model\n"])
    endings = vocabulary.encode([Control.END_TURN, Control.END_CALL])
    for start in range(len(context)):
        first = start + len(opening)
        if context[start:first] != opening:
            continue
        for place in range(first + 1, len(context)):
            yield place
            if context[place] in endings:
                break


def _pieces_after(prompt: Prompt, parts: list[Part]) -> list[Any]:
    """What the model has to write of these parts, since the prompt may have opened the thought for it."""
    pieces = write_parts(parts)
    if prompt.opens_thought:
        return pieces[len(OPEN_THOUGHT) :]
    return pieces
