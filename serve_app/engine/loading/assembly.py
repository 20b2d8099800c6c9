"""Arrange a checkpoint's named tensors as our weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.loading.adapters import Adapters
from serve_app.engine.loading.fusing import dense_matrix, expert_matrix
from serve_app.engine.loading.placement import spread
from serve_app.engine.loading.source import WeightSource
from serve_app.engine.model.linear import Linear, Mlp
from serve_app.engine.model.moe import Moe
from serve_app.engine.model.weights import AttentionShape, Layer, Rotary, Weights
from serve_app.utils.stages import begin_stage


@dataclass(frozen=True)
class Recipe:
    """What is done to the stored tensors on the way."""

    activation_dtype: torch.dtype
    dense_dtype: torch.dtype  # of plain dense weights
    quantization: str | None = None  # of the experts
    dense_quantization: str | None = None  # of attention and the dense MLP
    adapters: Adapters = field(default_factory=Adapters)

    @property
    def as_stored(self) -> "Recipe":
        """For the routers and the conditioning, which the published FP8 checkpoint does not quantise either."""
        return replace(self, dense_quantization=None)


def assemble(model: Any, source: WeightSource, devices: list[torch.device], recipe: Recipe) -> Weights:
    """`model` gives the architecture and may be empty; `source` gives the tensors."""
    config = model.config.text_config
    decoder = model.model.decoder
    stack = source.under("model.decoder")
    # First, because converting it takes as much memory again, and the layers have not used that up yet.
    embedding = stack.tensor("embed_tokens.weight").to(recipe.activation_dtype)
    homes = spread(config.num_hidden_layers, devices)
    layers = [_layer(model, index, replace(source, device=home), recipe) for index, home in enumerate(homes)]
    rotaries = {
        layer.shape: Rotary(
            getattr(decoder.rotary_emb, f"{kind}_inv_freq").to(source.device, torch.float32),
            getattr(decoder.rotary_emb, f"{kind}_attention_scaling"),
        )
        for layer, kind in zip(layers, config.layer_types, strict=True)
    }
    return Weights(
        dtype=recipe.activation_dtype,
        eps=float(config.rms_norm_eps),
        embedding=embedding,
        embedding_scale=torch.tensor(config.hidden_size**0.5).to(source.dtype).item(),  # rounded as in training
        conditioning_norm=_norm(stack, "self_conditioning.pre_norm"),
        conditioning=_mlp(stack.under("self_conditioning"), recipe.as_stored),
        layers=layers,
        rotaries=rotaries,
        final_norm=_norm(stack, "norm"),
        softcap=float(config.final_logit_softcapping),
        context_length=config.max_position_embeddings,
        bidirectional_images=config.use_bidirectional_attention == "vision",
        adapters=recipe.adapters.slots,
    )


def _layer(model: Any, index: int, root: WeightSource, recipe: Recipe) -> Layer:
    begin_stage(f"loading layer {index}")
    config = model.config.text_config
    module = model.model.decoder.layers[index].self_attn
    layer = root.under(f"model.decoder.layers.{index}")
    attention = layer.under("self_attn")
    experts = layer.under("experts")
    if config.layer_types[index] == "sliding_attention":
        key_dim = module.head_dim
        window = config.sliding_window
        projections = ["q_proj", "k_proj", "v_proj"]
    else:
        key_dim = _rotated_numbers(model, config.layer_types[index])
        window = None
        projections = ["q_proj", "k_proj"]
    router_norm = layer.tensor("router.scale").float() * config.hidden_size**-0.5
    dense_norm = _norm(layer, "pre_feedforward_layernorm")
    expert_norm = _norm(layer, "pre_feedforward_layernorm_2")
    encoder_scalar = root.tensor(f"model.encoder.language_model.layers.{index}.layer_scalar")
    return Layer(
        shape=AttentionShape(
            heads=config.num_attention_heads,
            kv_heads=module.k_proj.out_features // module.head_dim,
            head_dim=module.head_dim,
            key_dim=key_dim,
            window=window,
        ),
        attention_norm=_norm(layer, "input_layernorm"),
        qkv=_linear(attention, recipe, *projections),
        qk_norms=torch.stack([_norm(attention, "q_norm"), _norm(attention, "k_norm")]),
        attention_output=_linear(attention, recipe, "o_proj"),
        post_attention_norm=_norm(layer, "post_attention_layernorm"),
        feedforward_norms=torch.stack([dense_norm, router_norm, expert_norm]),
        dense=_mlp(layer.under("mlp"), recipe),
        moe=Moe(
            _linear(layer, recipe.as_stored, "router.proj"),
            layer.tensor("router.per_expert_scale").float(),
            config.top_k_experts,
            expert_matrix(experts, "gate_up_proj", ("gate_proj", "up_proj"), recipe.quantization),
            expert_matrix(experts, "down_proj", ("down_proj",), recipe.quantization),
        ),
        post_feedforward_norms=torch.stack([_norm(layer, f"post_feedforward_layernorm{n}") for n in ("_1", "_2", "")]),
        scalars=torch.cat([encoder_scalar, layer.tensor("layer_scalar")]).float(),
    )


def _rotated_numbers(model: Any, layer_type: str) -> int:
    """Of each head. The pairs after the last that has a frequency are never turned."""
    frequencies = getattr(model.model.decoder.rotary_emb, f"{layer_type}_inv_freq").tolist()
    return 2 * max((index + 1 for index, frequency in enumerate(frequencies) if frequency), default=1)


def _norm(source: WeightSource, module: str) -> Tensor:
    return source.tensor(f"{module}.weight").float()


def _mlp(source: WeightSource, recipe: Recipe) -> Mlp:
    return Mlp(_linear(source, recipe, "gate_proj", "up_proj"), _linear(source, recipe, "down_proj"))


def _linear(source: WeightSource, recipe: Recipe, *modules: str) -> Linear:
    matrix = dense_matrix(source, modules, recipe.dense_dtype, recipe.dense_quantization)
    return Linear(matrix, recipe.adapters.stacked(source, modules, recipe.activation_dtype))
