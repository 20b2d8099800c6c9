"""A layer's arithmetic, apart from attention and the experts' products. Every row is one token of some request."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import linear

from serve_app.engine.kernels.activation import gated
from serve_app.engine.model.weights import Layer, Mlp, Rotary


def rms_norm(rows: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if rows.is_cuda:  # one kernel there, but several passes on a CPU
        return functional.rms_norm(rows, rows.shape[-1:], weight, eps)
    wide = rows.float()
    mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(rows.shape[-1])
    normed = wide * mean_square.add_(eps).rsqrt_()
    return (normed if weight is None else normed.mul_(weight)).to(rows.dtype)


def mlp(rows: Tensor, weights: Mlp, eps: float) -> Tensor:
    return linear(gated(linear(rms_norm(rows, weights.input_norm, eps), weights.gate_up)), weights.down)


def rotation(positions: Tensor, rotary: Rotary, dtype: torch.dtype) -> Tensor:
    """[rows] to cosines and sines, [rows, 2, head_dim]. The sines carry the sign of each half."""
    angles = positions[:, None].float() * rotary.frequencies
    cos, sin = angles.cos(), angles.sin()
    return (torch.cat([cos, cos, -sin, sin], dim=-1) * rotary.scale).to(dtype).view(len(positions), 2, -1)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """[rows, heads, head_dim]"""
    swapped = heads.roll(heads.shape[-1] // 2, dims=-1)
    return (heads * rotation[:, :1]).addcmul_(swapped, rotation[:, 1:])


def project(hidden: Tensor, rotation: Tensor, layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """Queries [rows, heads, head_dim]; keys and values [rows, kv_heads, head_dim]."""
    shape = layer.shape
    heads = linear(rms_norm(hidden, layer.attention_norm, layer.eps), layer.qkv).unflatten(1, (-1, shape.head_dim))
    queries = rms_norm(heads[:, : shape.heads], layer.query_norm, layer.eps)
    keys = rms_norm(heads[:, shape.heads : shape.heads + shape.kv_heads], layer.key_norm, layer.eps)
    values = rms_norm(heads[:, -shape.kv_heads :], None, layer.eps)
    return rotate(queries, rotation), rotate(keys, rotation), values


def route(hidden: Tensor, attended: Tensor, layer: Layer) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The stream after attention; the experts' input; and each row's experts and their topk_weights, [rows, top_k]."""
    hidden = hidden + rms_norm(linear(attended, layer.attention_output), layer.post_attention_norm, layer.eps)
    scores = linear(rms_norm(hidden, layer.router_scale, layer.eps) * hidden.shape[1] ** -0.5, layer.router)
    best, topk_ids = scores.topk(layer.top_k, dim=-1)
    # A softmax over the topk_ids equals one over all, renormalised.
    topk_weights = best.softmax(dim=-1, dtype=torch.float32) * layer.expert_scales[topk_ids]
    return hidden, rms_norm(hidden, layer.expert_norm, layer.eps), topk_ids, topk_weights


def combine(hidden: Tensor, routed: Tensor, on_canvas: Tensor, layer: Layer) -> Tensor:
    """The layer's output. `on_canvas` is [rows, 1]: the encoder and the decoder differ only in the last factor."""
    dense = rms_norm(mlp(hidden, layer.dense, layer.eps), layer.post_dense_norm, layer.eps)
    both = dense + rms_norm(routed, layer.post_expert_norm, layer.eps)
    scalar = torch.where(on_canvas, layer.decoder_scalar, layer.encoder_scalar)
    return (hidden + rms_norm(both, layer.output_norm, layer.eps)) * scalar
