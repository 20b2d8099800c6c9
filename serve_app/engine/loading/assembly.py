"""Arrange a checkpoint's named tensors as our weights, quantising the experts on the way if asked."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.kernels.matrix import Matrix, quantize_fp8
from serve_app.engine.loading.placement import spread
from serve_app.engine.loading.source import Source
from serve_app.engine.model.linear import Linear, Mlp
from serve_app.engine.model.moe import Moe
from serve_app.engine.model.weights import AttentionShape, Layer, Rotary, Weights

_QUANTIZED_AT_ONCE = 16  # experts, since they pass through float32


def assemble(model: Any, source: Source, devices: list[torch.device], quantize: bool = False) -> Weights:
    """`model` gives the architecture and may be empty; `source` gives the tensors."""
    config, decoder = model.config.text_config, model.model.decoder
    homes = spread(config.num_hidden_layers, devices)
    layers = [_layer(model, index, replace(source, device=home), quantize) for index, home in enumerate(homes)]
    rotaries = {
        layer.shape: Rotary(
            getattr(decoder.rotary_emb, f"{kind}_inv_freq").to(source.device, torch.float32),
            getattr(decoder.rotary_emb, f"{kind}_attention_scaling"),
        )
        for layer, kind in zip(layers, config.layer_types, strict=True)
    }
    stack = source.under("model.decoder")
    return Weights(
        dtype=source.working_dtype,
        eps=float(config.rms_norm_eps),
        embedding=stack.tensor("embed_tokens.weight").to(source.working_dtype),
        embedding_scale=torch.tensor(config.hidden_size**0.5).to(source.dtype).item(),  # rounded as in training
        conditioning_norm=_norm(stack, "self_conditioning.pre_norm"),
        conditioning=_mlp(stack.under("self_conditioning")),
        layers=layers,
        rotaries=rotaries,
        final_norm=_norm(stack, "norm"),
        softcap=float(config.final_logit_softcapping),
        context_length=config.max_position_embeddings,
        bidirectional_images=config.use_bidirectional_attention == "vision",
    )


def _layer(model: Any, index: int, root: Source, quantize: bool) -> Layer:
    config, module = model.config.text_config, model.model.decoder.layers[index].self_attn
    layer = root.under(f"model.decoder.layers.{index}")
    attention = layer.under("self_attn")
    sliding = config.layer_types[index] == "sliding_attention"
    router_norm = layer.tensor("router.scale").float() * config.hidden_size**-0.5
    dense_norm, expert_norm = _norm(layer, "pre_feedforward_layernorm"), _norm(layer, "pre_feedforward_layernorm_2")
    encoder_scalar = root.tensor(f"model.encoder.language_model.layers.{index}.layer_scalar")
    return Layer(
        shape=AttentionShape(
            heads=config.num_attention_heads,
            kv_heads=module.k_proj.out_features // module.head_dim,
            head_dim=module.head_dim,
            window=config.sliding_window if sliding else None,
        ),
        attention_norm=_norm(layer, "input_layernorm"),
        qkv=_linear(attention, "q_proj", "k_proj", *(["v_proj"] if sliding else [])),
        qk_norms=torch.stack([_norm(attention, "q_norm"), _norm(attention, "k_norm")]),
        attention_output=_linear(attention, "o_proj"),
        post_attention_norm=_norm(layer, "post_attention_layernorm"),
        feedforward_norms=torch.stack([dense_norm, router_norm, expert_norm]),
        dense=_mlp(layer.under("mlp")),
        moe=Moe(
            _linear(layer, "router.proj"),
            layer.tensor("router.per_expert_scale").float(),
            config.top_k_experts,
            _experts(layer.under("experts"), "gate_up_proj", ("gate_proj", "up_proj"), config.num_experts, quantize),
            _experts(layer.under("experts"), "down_proj", ("down_proj",), config.num_experts, quantize),
        ),
        post_feedforward_norms=torch.stack([_norm(layer, f"post_feedforward_layernorm{n}") for n in ("_1", "_2", "")]),
        scalars=torch.cat([encoder_scalar, layer.tensor("layer_scalar")]).float(),
    )


def _norm(source: Source, module: str) -> Tensor:
    return source.tensor(f"{module}.weight").float()


def _mlp(source: Source) -> Mlp:
    return Mlp(_linear(source, "gate_proj", "up_proj"), _linear(source, "down_proj"))


def _linear(source: Source, *modules: str) -> Linear:
    matrix = source.matrix(*modules)
    return Linear(matrix if matrix.quantized else Matrix(_laid_out(matrix.values.to(source.working_dtype))))


def _experts(source: Source, fused: str, modules: tuple[str, ...], count: int, quantize: bool) -> Matrix:
    if source.has(fused):
        return expert_matrix(source.tensor(fused), quantize)
    # compressed-tensors stores each expert's matrices apart.
    matrix = source.matrix(*(f"{expert}.{module}" for expert in range(count) for module in modules))
    values = matrix.values.unflatten(0, (count, -1))
    if matrix.scales is None:
        return expert_matrix(values, quantize)
    return Matrix(_laid_out(values), matrix.scales.unflatten(0, (count, -1)))


def expert_matrix(values: Tensor, quantize: bool) -> Matrix:
    if not quantize:
        return Matrix(_laid_out(values))
    parts = [quantize_fp8(some) for some in values.split(_QUANTIZED_AT_ONCE)]
    scales = torch.cat([part.scales for part in parts if part.scales is not None])
    return Matrix(_laid_out(torch.cat([part.values for part in parts])), scales)


def _laid_out(values: Tensor) -> Tensor:
    """A CPU multiplies a few rows by a matrix faster if the matrix is stored by columns."""
    return values.mT.contiguous().mT if values.device.type == "cpu" else values
