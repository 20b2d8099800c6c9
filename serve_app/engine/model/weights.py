"""The text stack's tensors, arranged for our forward pass. Projections that share an input are fused."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass

import torch
from torch import Tensor

from serve_app.engine.kernels.matrix import Experts


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None  # None in a full-attention layer


@dataclass(frozen=True)
class Mlp:
    input_norm: Tensor
    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Layer:
    shape: AttentionShape
    eps: float
    attention_norm: Tensor
    qkv: Tensor  # A full-attention layer has no rows for v: its values come from its keys' projection.
    query_norm: Tensor
    key_norm: Tensor
    attention_output: Tensor
    post_attention_norm: Tensor
    dense: Mlp
    post_dense_norm: Tensor
    router: Tensor
    router_scale: Tensor
    expert_scales: Tensor
    top_k: int
    expert_norm: Tensor
    experts: Experts
    post_expert_norm: Tensor
    output_norm: Tensor
    encoder_scalar: Tensor
    decoder_scalar: Tensor

    @property
    def device(self) -> torch.device:
        return self.qkv.device


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor
    scale: float


@dataclass(frozen=True)
class Weights:
    dtype: torch.dtype  # of activations, the KV cache and all weights but the experts', which may be narrower
    eps: float
    embedding: Tensor  # also the head
    embedding_scale: float
    conditioning: Mlp
    layers: list[Layer]
    rotaries: dict[AttentionShape, Rotary]
    final_norm: Tensor
    softcap: float
    images_see_both_ways: bool

    @property
    def device(self) -> torch.device:
        return self.embedding.device


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])
