"""Arrange a checkpoint's named tensors as our weights, quantising the experts on the way if asked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.kernels import fp8
from serve_app.engine.kernels.matrix import ExpertMatrix, Experts
from serve_app.engine.loading.placement import activation_dtype, spread
from serve_app.engine.model.weights import AttentionShape, Layer, Mlp, Rotary, Weights
from serve_app.errors import StartupError


@dataclass(frozen=True)
class Source:
    """The tensors whose names start with `prefix`, as they should be on `device`."""

    tensors: Mapping[str, Tensor]
    dtype: torch.dtype
    device: torch.device
    prefix: str = ""

    @property
    def working_dtype(self) -> torch.dtype:
        return activation_dtype(self.dtype, self.device)

    def under(self, name: str) -> "Source":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def stored(self, name: str) -> Tensor:
        if not self.has(name):
            raise StartupError(f"model: the weights have no tensor {self.prefix}{name}")
        return self.tensors[self.prefix + name].to(self.device)

    def row_scales(self, name: str, rows: int) -> Tensor:
        return self.stored(f"{name}_scale").float().reshape(-1, 1).expand(rows, 1)

    def tensor(self, name: str) -> Tensor:
        values = self.stored(name)
        if values.dtype == fp8.FP8:
            return fp8.dequantize(values, self.row_scales(name, len(values)), self.dtype)
        return values.to(self.dtype) if values.is_floating_point() else values

    def weight(self, *modules: str) -> Tensor:
        """The modules' weights, one above the other."""
        parts = [self.tensor(f"{module}.weight") for module in modules]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self.working_dtype)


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
        eps=config.rms_norm_eps,
        embedding=stack.weight("embed_tokens"),
        embedding_scale=torch.tensor(config.hidden_size**0.5).to(source.dtype).item(),  # rounded as in training
        conditioning=_mlp(stack.under("self_conditioning"), stack.weight("self_conditioning.pre_norm")),
        layers=layers,
        rotaries=rotaries,
        final_norm=stack.weight("norm"),
        softcap=config.final_logit_softcapping,
        images_see_both_ways=config.use_bidirectional_attention == "vision",
    )


def _layer(model: Any, index: int, root: Source, quantize: bool) -> Layer:
    config, module = model.config.text_config, model.model.decoder.layers[index].self_attn
    layer = root.under(f"model.decoder.layers.{index}")
    attention = layer.under("self_attn")
    sliding = config.layer_types[index] == "sliding_attention"
    return Layer(
        shape=AttentionShape(
            heads=config.num_attention_heads,
            kv_heads=module.k_proj.out_features // module.head_dim,
            head_dim=module.head_dim,
            window=config.sliding_window if sliding else None,
        ),
        eps=config.rms_norm_eps,
        attention_norm=layer.weight("input_layernorm"),
        qkv=attention.weight("q_proj", "k_proj", *(["v_proj"] if sliding else [])),
        query_norm=attention.weight("q_norm"),
        key_norm=attention.weight("k_norm"),
        attention_output=attention.weight("o_proj"),
        post_attention_norm=layer.weight("post_attention_layernorm"),
        dense=_mlp(layer.under("mlp"), layer.weight("pre_feedforward_layernorm")),
        post_dense_norm=layer.weight("post_feedforward_layernorm_1"),
        router=layer.weight("router.proj"),
        router_scale=layer.tensor("router.scale"),
        expert_scales=layer.tensor("router.per_expert_scale"),
        top_k=config.top_k_experts,
        expert_norm=layer.weight("pre_feedforward_layernorm_2"),
        experts=_experts(layer.under("experts"), config.num_experts, quantize),
        post_expert_norm=layer.weight("post_feedforward_layernorm_2"),
        output_norm=layer.weight("post_feedforward_layernorm"),
        encoder_scalar=root.tensor(f"model.encoder.language_model.layers.{index}.layer_scalar"),
        decoder_scalar=layer.tensor("layer_scalar"),
    )


def _mlp(source: Source, input_norm: Tensor) -> Mlp:
    return Mlp(input_norm, source.weight("gate_proj", "up_proj"), source.weight("down_proj"))


def _experts(source: Source, count: int, quantize: bool) -> Experts:
    if source.has("gate_up_proj"):
        return Experts(*(expert_matrix(source.tensor(name), quantize) for name in ("gate_up_proj", "down_proj")))
    gate_up, down = ("gate_proj", "up_proj"), ("down_proj",)
    return Experts(_fused(source, count, gate_up, quantize), _fused(source, count, down, quantize))


def expert_matrix(values: Tensor, quantize: bool) -> ExpertMatrix:
    if not quantize:
        return ExpertMatrix(_laid_out(values))
    quantized, scales = zip(*map(fp8.quantize, values), strict=True)  # By expert: it passes through float32.
    return ExpertMatrix(_laid_out(torch.stack(quantized)), torch.stack(scales))


def _fused(source: Source, count: int, modules: tuple[str, ...], quantize: bool) -> ExpertMatrix:
    """compressed-tensors stores each expert's matrices apart."""
    names = [f"{expert}.{module}.weight" for expert in range(count) for module in modules]
    parts = [source.stored(name) for name in names]
    values = torch.stack(parts).view(count, -1, parts[0].shape[1])
    if values.dtype != fp8.FP8:
        return expert_matrix(values.to(source.dtype), quantize)
    scales = torch.stack([source.row_scales(name, len(parts[0])) for name in names])
    return ExpertMatrix(_laid_out(values), scales.view(count, -1, 1))


def _laid_out(values: Tensor) -> Tensor:
    """A CPU multiplies a few rows by a matrix twice as fast if the matrix is stored by columns."""
    return values.mT.contiguous().mT if values.device.type == "cpu" else values
