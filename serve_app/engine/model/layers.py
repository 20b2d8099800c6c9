"""One layer, as a function of a forward batch and weights."""

import torch
from torch import Tensor

from serve_app.engine.kernels.attention import LayerCache
from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.rows import RowFormat, Rows
from serve_app.engine.model.batch import ForwardBatch
from serve_app.engine.model.weights import Layer, Rotary
from serve_app.engine.ranks import Ranks


def rotation(positions: Tensor, rotary: Rotary) -> Tensor:
    """[rows] to cosines and sines, [rows, 2, head_dim / 2] in float32."""
    angles = positions[:, None] * rotary.frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(rotary.scale)


def attention(
    normed: Rows,
    rotation: Tensor,
    batch: ForwardBatch,
    layer: Layer,
    cache: LayerCache,
    eps: float,
    backends: Backends,
) -> Tensor:
    shape = layer.shape
    metadata = batch.attention[layer.shape]
    qkv = layer.qkv(normed, batch.adapter_slots, backends).unflatten(1, (-1, shape.head_dim))
    queries = backends.attention.rotate_and_cache(qkv, layer.qk_norms, rotation, cache, metadata, shape.heads, eps)
    attended = backends.attention.attend(queries, cache, metadata, layer.attention_output.input_format(backends))
    if isinstance(attended, Tensor):  # Rounded rows are flat already.
        attended = attended.flatten(1)
    return layer.attention_output(attended, batch.adapter_slots, backends)


def feedforward_formats(layer: Layer, backends: Backends) -> tuple[RowFormat, ...]:
    return (
        layer.dense.gate_up.input_format(backends),
        layer.moe.router.input_format(backends),
        backends.experts.input_format(layer.moe.gate_up),
    )


def feedforward(
    hidden: Tensor,
    attended: Tensor,
    batch: ForwardBatch,
    layer: Layer,
    next_norm: Tensor,
    next_format: RowFormat,
    eps: float,
    backends: Backends,
    ranks: Ranks,
) -> tuple[Tensor, Rows]:
    """The dense MLP and the experts, side by side. Returns the layer's output, both as it is and under `next_norm`."""
    norms = backends.norms
    formats = feedforward_formats(layer, backends)
    hidden, normed = norms.after_attention(
        hidden, attended, layer.post_attention_norm, layer.feedforward_norms, eps, formats=formats
    )
    dense_input, router_input, expert_input = normed
    dense = layer.dense(dense_input, batch.adapter_slots, backends)
    routed = layer.moe(router_input, expert_input, batch.positions, batch.adapter_slots, backends)
    if ranks.count > 1:  # Each has its own norm, so they stay apart, but they travel together.
        dense, summed = ranks.all_reduce(torch.stack([dense, routed[:, 0]]))
        routed = summed[:, None]
    return norms.after_feedforward(
        hidden,
        dense,
        routed,
        layer.post_feedforward_norms,
        layer.scalars,
        batch.is_canvas,
        next_norm,
        eps,
        format=next_format,
    )
