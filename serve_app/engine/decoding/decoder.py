"""The interface between the engine and a way of decoding."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from serve_app.blocks import Draft
from serve_app.engine.decoding.canvas import Canvas
from serve_app.engine.decoding.writer import Writer
from serve_app.engine.model.head import SamplerOutput


@dataclass(frozen=True)
class Prediction:
    hidden: Tensor  # the canvas's rows, or else the last token's
    sampled: SamplerOutput | None = None


class Decoder(Protocol):
    writer: Writer

    def next_canvas(self) -> Canvas | None:
        """What the model reads after the final tokens. With None it predicts from the last of them."""

    def update(self, prediction: Prediction) -> tuple[Draft | None, bool]:
        """Returns a draft to show, and whether the writer's block is whole."""
