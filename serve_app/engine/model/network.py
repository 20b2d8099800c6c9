"""One forward pass over any mix of requests: prompt chunks, finished blocks and canvases."""

import torch
from torch import Tensor

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.rows import RowFormat, unrounded
from serve_app.engine.model import layers, vocabulary
from serve_app.engine.model.batch import ForwardBatch
from serve_app.engine.model.kv_cache import KVCache
from serve_app.engine.model.weights import Weights


def forward(batch: ForwardBatch, weights: Weights, cache: KVCache, backends: Backends) -> Tensor:
    """The final hidden states, [rows, hidden]. Every row writes its keys and values to its slots on the way."""
    eps = weights.eps
    device = weights.device
    hidden = _embed(batch, weights, backends)
    rotations = {shape: layers.rotation(batch.positions, rotary) for shape, rotary in weights.rotaries.items()}
    norms = [*(layer.attention_norm for layer in weights.layers), weights.final_norm]
    formats: list[RowFormat] = [*(layer.qkv.input_format(backends) for layer in weights.layers), "plain"]
    normed = backends.norms.rms_norm(hidden, norms[0].to(device), eps, formats[0])
    for layer, layer_cache, next_norm, next_format in zip(
        weights.layers, cache.layers, norms[1:], formats[1:], strict=True
    ):
        if layer.device != device:
            device = layer.device
            hidden = hidden.to(device)
            normed = normed.to(device)
            batch = batch.for_layers_on(device)
            rotations = {shape: rotation.to(device) for shape, rotation in rotations.items()}
        attended = layers.attention(normed, rotations[layer.shape], batch, layer, layer_cache, eps, backends)
        attended = weights.ranks.all_reduce(attended)
        hidden, normed = layers.feedforward(
            hidden, attended, batch, layer, next_norm.to(device), next_format, eps, backends, weights.ranks
        )
    return unrounded(normed).to(weights.device)


def _embed(batch: ForwardBatch, weights: Weights, backends: Backends) -> Tensor:
    """Only the leader has the canvases' states and the images, so every rank goes on from its rows."""
    count = len(batch.canvases)
    state = batch.canvases.state
    token_ids = batch.token_ids
    if count:
        on_canvas = torch.where(state.kept_tokens >= 0, state.kept_tokens, token_ids[:count])
        token_ids = torch.cat([on_canvas, token_ids[count:]])
    rows = vocabulary.embed(token_ids, weights).mul_(weights.embedding_scale)
    if count:
        format = weights.conditioning.gate_up.input_format(backends)
        conditioning = backends.norms.rms_norm(state.conditioning, weights.conditioning_norm, weights.eps, format)
        slots = None if batch.adapter_slots is None else batch.adapter_slots[:count]
        conditioned = weights.conditioning(conditioning, slots, backends).add_(rows[:count])
        rows[:count] = unrounded(backends.norms.rms_norm(conditioned, None, weights.eps))
    if batch.images:
        causal = rows[count:]
        torch.where(batch.images.is_image[:, None] > 0, batch.images.embeddings, causal, out=causal)
    return weights.ranks.broadcast(rows)
