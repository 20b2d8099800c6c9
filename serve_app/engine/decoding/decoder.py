"""The interface between the engine and a way of decoding. A new way changes neither the scheduler nor the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from serve_app.blocks import Block, Draft
from serve_app.engine.model.step import StepInput, StepOutput


@dataclass(frozen=True)
class Progress:
    draft: Draft | None = None
    block: Block | None = None
    kept: int = 0  # tokens of the step's draft that became final, and so are in the cache already
    # Work that would hold up the batch. The engine calls it on another thread, and the request sits out until then.
    deferred: Callable[[], "Progress"] | None = None


class Decoder(Protocol):
    @property
    def tokens(self) -> list[int]:
        """The prompt and the final tokens. The engine encodes whichever are new before the next step."""

    @property
    def next_input(self) -> StepInput:
        """What the next step reads after the tokens. Without a canvas, the last of them must be new."""

    def start(self) -> Progress:
        """What can be said before any step."""

    def update(self, output: StepOutput) -> Progress:
        """Called on the step's thread. The request ends with a block that has a `finish`."""
