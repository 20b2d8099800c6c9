"""The text stack's tensors, arranged for our forward pass.

Projections that share an input are fused, and norms that one kernel applies are stacked. Norms and scalars are float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass

import torch
from torch import Tensor

from serve_app.engine.model.adapter_slots import AdapterSlots
from serve_app.engine.model.linear import Linear, Mlp
from serve_app.engine.model.moe import Moe
from serve_app.engine.ranks import Ranks


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    key_dim: int  # the numbers of a key that the cache holds: see `LayerCache`
    window: int | None  # None in a full-attention layer


@dataclass(frozen=True)
class Layer:
    shape: AttentionShape
    attention_norm: Tensor
    qkv: Linear  # A full-attention layer has no rows for v: its values come from its keys' projection.
    qk_norms: Tensor  # [2, head_dim]
    attention_output: Linear
    post_attention_norm: Tensor
    feedforward_norms: Tensor  # [3, hidden]: for the inputs of the dense MLP, the router and the experts
    dense: Mlp
    moe: Moe
    post_feedforward_norms: Tensor  # [3, hidden]: for the outputs of the dense MLP and the experts, and for their sum
    scalars: Tensor  # [2]: the encoder's and the decoder's

    @property
    def device(self) -> torch.device:
        return self.scalars.device

    @property
    def linears(self) -> list[Linear]:
        return [self.qkv, self.attention_output, self.dense.gate_up, self.dense.down, self.moe.router]


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor
    scale: float


@dataclass(frozen=True)
class Weights:
    dtype: torch.dtype  # of activations, the KV cache and the embedding. On a CPU other weights may be narrower.
    eps: float
    embedding: Tensor  # also the head. Of several ranks, each has as many of its rows.
    vocabulary_size: int
    embedding_scale: float
    conditioning_norm: Tensor
    conditioning: Mlp
    layers: list[Layer]
    rotaries: dict[AttentionShape, Rotary]  # one for each kind of layer
    final_norm: Tensor
    softcap: float
    context_length: int
    bidirectional_images: bool
    adapters: AdapterSlots = field(default_factory=AdapterSlots)
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def device(self) -> torch.device:
        return self.embedding.device


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in([getattr(value, each.name) for each in fields(value)])
