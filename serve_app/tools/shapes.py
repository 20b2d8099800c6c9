"""Random weights in the published model's layout: at full size, with six layers, or with an eighth of each width."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.loading import loader
from serve_app.engine.loading.assembly import Recipe
from serve_app.engine.loading.fusing import quantized_experts
from serve_app.engine.loading.loader import LoadedModel
from serve_app.engine.model.linear import Linear, Mlp
from serve_app.engine.model.weights import Layer
from serve_app.engine.options import EngineOptions
from serve_app.gemma import blank
from serve_app.tools.layouts import stored_tensors
from serve_app.tools.lone_rank import lone_rank

CANVAS = 256
PUBLISHED_VOCABULARY = 262_144
ONE_PERIOD: dict[str, Any] = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
_FIFTH_OF_THE_VOCABULARY = 51 * 1024  # so that beside a fifth of the layers the head has its usual share of a step
# What the widths are divided by, and any other change.
SHAPES: dict[str, tuple[int, dict[str, Any]]] = {
    "eighth": (8, {}),
    "six-layers": (1, ONE_PERIOD | {"vocab_size": _FIFTH_OF_THE_VOCABULARY}),
    "full": (1, {}),
}
_EXPERTS_REACHED = 84  # by a canvas on the real weights, in Google's report
_INPUT_SCALE = 0.02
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
_VISION_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "position_embedding_size": 10_240,
    "standardize": True,
}


def config_of(shape: str, **changes: Any) -> Any:
    widths = _WIDTHS | _HEAD_WIDTHS | {"vocab_size": PUBLISHED_VOCABULARY}
    divisor, layers = SHAPES[shape]
    narrowed = {name: width // divisor for name, width in widths.items()}
    return blank.model_config(CANVAS, **_LAYOUT | narrowed | layers | changes)


def random_model(shape: str, device: str, dtype: torch.dtype, **changes: Any) -> Any:
    """It never converges and never stops, so a request costs exactly the steps that it asks for."""
    torch.manual_seed(0)
    # Not transformers' own initialisation, which would hold the layers twice before tying them.
    model = loader.empty_model(config_of(shape, **changes), dtype)
    made: dict[str, Tensor] = {}
    for name, empty in model.named_parameters(remove_duplicate=False):
        twin = name.replace("encoder.language_model", "decoder").replace("lm_head", "model.decoder.embed_tokens")
        if shape == "six-layers":  # The engine copies a CPU's experts, and few machines could hold them all twice.
            twin = re.sub(r"layers\.\d+\.experts", "layers.0.experts", twin)
        if twin not in made:
            values = torch.ones(empty.shape, dtype=dtype, device=device)
            if empty.dim() > 1:  # Norms and scales stay at one.
                values.normal_(std=0.02)
            made[twin] = torch.nn.Parameter(values)
        made[name] = made[twin]
    model.load_state_dict(made, strict=False, assign=True)
    model.to(device)
    model.generation_config = blank.generation_config()
    model.eval().requires_grad_(False)
    model.model.decoder.embed_tokens.weight[: len(blank.SPECIAL_TOKENS)] = 0
    # The experts beyond this number score 0, and eight of the others always score more.
    for layer in model.model.decoder.layers:
        layer.router.proj.weight[_EXPERTS_REACHED:] = 0
    return model


def model_without_storage(
    shape: str, layout: str, quantization: str | None = None, dense_quantization: str | None = None, **changes: Any
) -> LoadedModel:
    options = EngineOptions(quantization=quantization, dense_quantization=dense_quantization)
    return model_for_rank(shape, layout, options, **changes)


def model_for_rank(shape: str, layout: str, options: EngineOptions, rank: int = 0, **changes: Any) -> LoadedModel:
    """What the loader makes of a checkpoint in one of the published layouts, with the published vision tower."""
    config = config_of(shape, **changes)
    config.vision_config = type(config.vision_config)(**_VISION_TOWER)
    with _disable_current_modes():  # An empty model's tensors stand for none on the device.
        model = loader.empty_model(config, torch.bfloat16)
        stored = stored_tensors(model, layout)
    recipe = Recipe(
        torch.bfloat16,
        torch.bfloat16,
        options.quantization,
        options.dense_quantization,
        ranks=lone_rank(rank, options.tensor_parallel_size),
        fp4_activations=options.fp4_activations,
    )
    weights, vision = loader.read_weights(model, stored, [torch.device("meta")], recipe, {})
    return LoadedModel(weights, DenoisingConfig(CANVAS, ()), vision)


def quantized(layer: Layer, format: str, parts: Collection[str] = ("experts",)) -> Layer:
    """The parts are those of `LAYOUTS`. One that is quantised already stays as it is."""

    def dense(part: str, linear: Linear) -> Linear:
        if part not in parts or linear.matrix.format != "plain":
            return linear
        return replace(linear, matrix=quantized_experts(linear.matrix.values[None], format)[0])

    def experts(matrix: Matrix) -> Matrix:
        return quantized_experts(matrix.values, format) if "experts" in parts and matrix.format == "plain" else matrix

    return replace(
        layer,
        qkv=dense("self_attn", layer.qkv),
        attention_output=dense("self_attn", layer.attention_output),
        dense=Mlp(dense("mlp", layer.dense.gate_up), dense("mlp", layer.dense.down)),
        moe=replace(layer.moe, gate_up=experts(layer.moe.gate_up), down=experts(layer.moe.down)),
    )


def calibrated(layer: Layer) -> Layer:
    """With input scales for its NVFP4 experts, under which no random input is clipped."""

    def scaled(matrix: Matrix) -> Matrix:
        return replace(matrix, input_scales=torch.full((len(matrix.values), 1, 1), _INPUT_SCALE, device=layer.device))

    return replace(layer, moe=replace(layer.moe, gate_up=scaled(layer.moe.gate_up), down=scaled(layer.moe.down)))
