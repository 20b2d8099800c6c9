"""Ask about some state so that each answer is one token: the label of an option."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.conversation import Image
from serve_app.gemma.prompt.render import OPEN_THOUGHT
from serve_app.gemma.vocabulary import Control, Piece

LABELS = string.ascii_uppercase + string.ascii_lowercase + string.digits
INSTRUCTION = "\nReply with the label of one option and nothing else."
Content = Sequence[str | Image]


@dataclass(frozen=True)
class Question:
    text: Content
    options: Sequence[Content]

    @property
    def labels(self) -> str:
        return LABELS[: len(self.options)]


def state_section(state: Content) -> list[Piece | Image]:
    """The part of the prompt that all the questions share."""
    return [Control.BOS, Control.TURN, "user\n", *state, "\n\n"]


def question_section(question: Question) -> list[Piece | Image]:
    """It ends with an empty thought, since the model would otherwise often begin with one."""
    listed: list[Piece | Image] = []
    for label, option in zip(question.labels, question.options, strict=True):
        listed += [f"\n{label}. ", *option]
    reply: list[Piece] = [Control.TURN, "model\n", *OPEN_THOUGHT, Control.END_CHANNEL]
    return [*question.text, *listed, INSTRUCTION, Control.END_TURN, "\n", *reply]
