"""The layers in order, over packed rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.kernels import experts
from serve_app.engine.model import layers
from serve_app.engine.model.weights import AttentionShape, Experts, Layer, Weights

# Given a layer's index, queries, keys and values, it fills the last tensor, which is shaped like the queries.
Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor], None]
ExpertProduct = Callable[[Tensor, Tensor, Tensor, Experts], Tensor]


@dataclass(frozen=True)
class ForwardBatch:
    hidden: Tensor  # [rows, hidden]
    on_canvas: Tensor  # [rows, 1]
    rotations: dict[AttentionShape, Tensor]


@dataclass(frozen=True)
class Stack:
    """The parts of a layer are fields, so that compiled or faster ones can take their place."""

    weights: Weights
    experts: ExpertProduct = experts.one_by_one
    project: Callable[[Tensor, Tensor, Layer], tuple[Tensor, Tensor, Tensor]] = layers.project
    route: Callable[[Tensor, Tensor, Layer], tuple[Tensor, Tensor, Tensor, Tensor]] = layers.route
    combine: Callable[[Tensor, Tensor, Tensor, Layer], Tensor] = layers.combine

    def __call__(self, rows: ForwardBatch, attend: Attend) -> Tensor:
        hidden = rows.hidden
        for index, layer in enumerate(self.weights.layers):
            hidden = hidden.to(layer.device)
            queries, keys, values = self.project(hidden, rows.rotations[layer.shape].to(layer.device), layer)
            attended = torch.empty_like(queries, memory_format=torch.contiguous_format)
            attend(index, queries, keys, values, attended)
            hidden = self.finish(hidden, attended, rows.on_canvas.to(layer.device), layer)
        return hidden.to(self.weights.device)

    def finish(self, hidden: Tensor, attended: Tensor, on_canvas: Tensor, layer: Layer) -> Tensor:
        hidden, inputs, topk_ids, topk_weights = self.route(hidden, attended.flatten(1), layer)
        return self.combine(hidden, self.experts(inputs, topk_ids, topk_weights, layer.experts), on_canvas, layer)
