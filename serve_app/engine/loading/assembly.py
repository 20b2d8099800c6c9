"""Arrange a checkpoint's named tensors as our weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.loading.adapters import Adapters
from serve_app.engine.loading.calibration import with_input_scales
from serve_app.engine.loading.fusing import dense_matrix, expert_matrix
from serve_app.engine.loading.placement import spread
from serve_app.engine.loading.shares import Cut, share_of, share_of_heads, share_of_mlp, share_of_vocabulary
from serve_app.engine.loading.source import WeightSource
from serve_app.engine.model.linear import Linear, Mlp
from serve_app.engine.model.moe import Moe
from serve_app.engine.model.weights import AttentionShape, Layer, Rotary, Weights
from serve_app.engine.ranks import Ranks
from serve_app.utils.stages import begin_stage


@dataclass(frozen=True)
class Recipe:
    """What is done to the stored tensors on the way."""

    activation_dtype: torch.dtype
    dense_dtype: torch.dtype  # of plain dense weights
    quantization: str | None = None  # of the experts
    dense_quantization: str | None = None  # of attention and the dense MLP
    adapters: Adapters = field(default_factory=Adapters)
    ranks: Ranks = field(default_factory=Ranks)
    fp4_activations: bool = False

    @property
    def as_stored(self) -> "Recipe":
        """For the routers and the conditioning, which are small. The published FP8 does not quantise them either."""
        return replace(self, dense_quantization=None, ranks=Ranks())


def assemble(model: Any, source: WeightSource, devices: list[torch.device], recipe: Recipe) -> Weights:
    """`model` gives the architecture and may be empty; `source` gives the tensors."""
    config = model.config.text_config
    decoder = model.model.decoder
    stack = source.under("model.decoder")
    # First, because converting it takes as much memory again, and the layers have not used that up yet.
    embedding = _embedding(stack, config.vocab_size, recipe)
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
        vocabulary_size=config.vocab_size,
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
        ranks=recipe.ranks,
    )


def _embedding(stack: WeightSource, size: int, recipe: Recipe) -> Tensor:
    tokens = share_of_vocabulary(size, recipe.ranks)
    embedding = stack.only(tokens.own).tensor("embed_tokens.weight").to(recipe.activation_dtype)
    if missing := tokens.size - len(embedding):
        return pad(embedding, (0, 0, 0, missing))
    return embedding


def _layer(model: Any, index: int, root: WeightSource, recipe: Recipe) -> Layer:
    begin_stage(f"loading layer {index}")
    config = model.config.text_config
    module = model.model.decoder.layers[index].self_attn
    layer = root.under(f"model.decoder.layers.{index}")
    attention = layer.under("self_attn")
    all_kv_heads = module.k_proj.out_features // module.head_dim
    heads, kv_heads = share_of_heads(config.num_attention_heads, all_kv_heads, recipe.ranks)
    queries = heads.times(module.head_dim)
    keys = kv_heads.times(module.head_dim)
    if config.layer_types[index] == "sliding_attention":
        key_dim = module.head_dim
        window = config.sliding_window
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    else:
        key_dim = _rotated_numbers(model, config.layer_types[index])
        window = None
        projections = {"q_proj": queries, "k_proj": keys}
    router_norm = layer.tensor("router.scale").float() * config.hidden_size**-0.5
    dense_norm = _norm(layer, "pre_feedforward_layernorm")
    expert_norm = _norm(layer, "pre_feedforward_layernorm_2")
    encoder_scalar = root.tensor(f"model.encoder.language_model.layers.{index}.layer_scalar")
    return Layer(
        shape=AttentionShape(
            heads=heads.size,
            kv_heads=kv_heads.size,
            head_dim=module.head_dim,
            key_dim=key_dim,
            window=window,
        ),
        attention_norm=_norm(layer, "input_layernorm"),
        qkv=_linear(attention, recipe, Cut.by_outputs(*projections.values()), *projections),
        qk_norms=torch.stack([_norm(attention, "q_norm"), _norm(attention, "k_norm")]),
        attention_output=_linear(attention, recipe, Cut.by_inputs(queries), "o_proj"),
        post_attention_norm=_norm(layer, "post_attention_layernorm"),
        feedforward_norms=torch.stack([dense_norm, router_norm, expert_norm]),
        dense=_mlp(layer.under("mlp"), recipe),
        moe=_moe(layer, config, recipe),
        post_feedforward_norms=torch.stack([_norm(layer, f"post_feedforward_layernorm{n}") for n in ("_1", "_2", "")]),
        scalars=torch.cat([encoder_scalar, layer.tensor("layer_scalar")]).float(),
    )


def _rotated_numbers(model: Any, layer_type: str) -> int:
    """Of each head. The pairs after the last that has a frequency are never turned."""
    frequencies = getattr(model.model.decoder.rotary_emb, f"{layer_type}_inv_freq").tolist()
    return 2 * max((index + 1 for index, frequency in enumerate(frequencies) if frequency), default=1)


def _norm(source: WeightSource, module: str) -> Tensor:
    return source.tensor(f"{module}.weight").float()


def _moe(layer: WeightSource, config: Any, recipe: Recipe) -> Moe:
    experts = layer.under("experts")
    share = share_of(config.num_experts, recipe.ranks)
    first_expert = None
    if recipe.ranks.count > 1:
        first_expert = config.num_experts if share.is_duplicate else share.own.start  # No choice is past the last.

    def matrix(fused: str, *modules: str) -> Matrix:
        weights = expert_matrix(experts, fused, modules, share.own, recipe.quantization)
        return with_input_scales(weights, experts, modules, share.own) if recipe.fp4_activations else weights

    return Moe(
        _linear(layer, recipe.as_stored, Cut(), "router.proj"),
        layer.tensor("router.per_expert_scale").float(),
        config.top_k_experts,
        matrix("gate_up_proj", "gate_proj", "up_proj"),
        matrix("down_proj", "down_proj"),
        first_expert,
    )


def _mlp(source: WeightSource, recipe: Recipe) -> Mlp:
    inner = share_of_mlp(source.shape("up_proj.weight")[0], recipe.ranks)
    gate_up = _linear(source, recipe, Cut.by_outputs(inner, inner), "gate_proj", "up_proj")
    return Mlp(gate_up, _linear(source, recipe, Cut.by_inputs(inner), "down_proj"))


def _linear(source: WeightSource, recipe: Recipe, cut: Cut, *modules: str) -> Linear:
    matrix = dense_matrix(source, modules, cut, recipe.dense_dtype, recipe.dense_quantization)
    return Linear(matrix, recipe.adapters.stacked(source, modules, cut, recipe.activation_dtype), cut.is_duplicate)
