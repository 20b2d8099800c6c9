"""The interface between the engine and a way of decoding. A new way changes neither the scheduler nor the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from serve_app.engine.decoding.widths import WidthByLoad
from serve_app.engine.model.step import PendingOutput, StepInput, StepOutput
from serve_app.jobs import Block, CanvasDraft


@dataclass(frozen=True)
class Progress:
    draft: CanvasDraft | None = None
    block: Block | None = None
    kept: int = 0  # tokens of the step's draft that became final, and so are in the cache already
    # Work that would hold up the batch. The engine calls it on another thread, and the request sits out until then.
    deferred: Callable[[], "Progress"] | None = None


class Decoder(Protocol):
    def tokens_from(self, start: int) -> list[int]:
        """Of the prompt and the final tokens. The engine encodes whichever are new before the next step."""

    @property
    def next_input(self) -> StepInput:
        """What the next step reads after the tokens. Without a canvas, the last of them must be new."""

    def start(self) -> Progress:
        """What can be said before any step."""

    def follow(self, policy: WidthByLoad) -> bool:
        """Give a block that has not begun the width that the load calls for. Returns whether `next_input` changed."""

    def look_ahead(self, pending: PendingOutput) -> StepInput:
        """The step after the one that is running, or None if that is likely to depend on its result.

        The step's output is used only if, after `update`, this very object is the `next_input`.
        """

    def update(self, output: StepOutput) -> Progress:
        """Called on the step's thread. The request ends with a block that has a `finish`."""
