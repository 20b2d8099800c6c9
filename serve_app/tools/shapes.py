"""Random weights in the published model's layout: at full size, or with every width divided by eight."""

from dataclasses import replace
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import DiffusionGemmaForBlockDiffusion

from serve_app.engine.kernels.matrix import quantize_fp8
from serve_app.engine.loading.assembly import assemble, expert_matrix
from serve_app.engine.loading.source import Source
from serve_app.engine.model.linear import Linear, Mlp
from serve_app.engine.model.weights import Layer, Weights
from serve_app.gemma import blank

CANVAS = 256
PUBLISHED_VOCABULARY = 262_144
SHAPES = {"eighth": 8, "full": 1}  # what the widths are divided by
_EXPERTS_REACHED = 84  # by a canvas on the real weights, in Google's report
_WIDTHS = {"hidden_size": 2816, "intermediate_size": 2112, "moe_intermediate_size": 704}
_HEAD_WIDTHS = {"head_dim": 256, "global_head_dim": 512}
_LAYOUT = {
    "num_hidden_layers": 30,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
    "sliding_window": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "num_experts": 128,
    "top_k_experts": 8,
    "max_position_embeddings": 262_144,
}


def config_of(shape: str, **changes: Any) -> Any:
    widths = _WIDTHS | _HEAD_WIDTHS | {"vocab_size": PUBLISHED_VOCABULARY}
    return blank.model_config(
        CANVAS, **_LAYOUT | {name: width // SHAPES[shape] for name, width in widths.items()} | changes
    )


def empty_model(shape: str, dtype: torch.dtype, **changes: Any) -> Any:
    with init_empty_weights(include_buffers=False):
        return DiffusionGemmaForBlockDiffusion._from_config(config_of(shape, **changes), dtype=dtype)


def random_model(shape: str, device: str, dtype: torch.dtype, **changes: Any) -> Any:
    """It never converges and never stops, so a request costs exactly the steps that it asks for."""
    torch.manual_seed(0)
    model = empty_model(shape, dtype, **changes)  # transformers would hold the layers twice before tying them.
    made: dict[str, Tensor] = {}
    for name, empty in model.named_parameters(remove_duplicate=False):
        twin = name.replace("encoder.language_model", "decoder").replace("lm_head", "model.decoder.embed_tokens")
        if twin not in made:
            values = torch.ones(empty.shape, dtype=dtype, device=device)
            made[twin] = torch.nn.Parameter(values.normal_(std=0.02) if empty.dim() > 1 else values)
        made[name] = made[twin]
    model.load_state_dict(made, strict=False, assign=True)
    model.to(device)
    model.generation_config = blank.generation_config()
    model.eval().requires_grad_(False)
    model.model.decoder.embed_tokens.weight[: len(blank.SPECIAL_TOKENS)] = 0
    for layer in model.model.decoder.layers:  # These score 0, and eight of the others always score more.
        layer.router.proj.weight[_EXPERTS_REACHED:] = 0
    return model


def weights_without_storage(shape: str, fp8_experts: bool, fp8_dense: bool = False, **changes: Any) -> Weights:
    model, meta = empty_model(shape, torch.bfloat16, **changes), torch.device("meta")
    weights = assemble(model, Source(model.state_dict(), torch.bfloat16, torch.bfloat16, meta), [meta])
    return replace(weights, layers=[in_fp8(layer, fp8_dense) for layer in weights.layers]) if fp8_experts else weights


def in_fp8(layer: Layer, dense: bool) -> Layer:
    """The experts, as `quantization: fp8` has them. With `dense`, all that the published FP8 checkpoint has."""
    gate_up, down = (expert_matrix(matrix.values, quantize=True) for matrix in (layer.moe.gate_up, layer.moe.down))
    layer = replace(layer, moe=replace(layer.moe, gate_up=gate_up, down=down))
    if not dense:
        return layer
    plain = layer.qkv, layer.attention_output, layer.dense.gate_up, layer.dense.down
    qkv, output, *mlp = (Linear(quantize_fp8(linear.matrix.values.contiguous())) for linear in plain)
    return replace(layer, qkv=qkv, attention_output=output, dense=Mlp(*mlp))
