"""What a checkpoint's config may ask for. This refuses early; the loader then goes by the tensors themselves."""

from typing import Any

from serve_app.model_files.shards import USE_THE_ORIGINAL

_FORMATS = "Easel reads bf16, FP8, NVFP4 and symmetric int4. " + USE_THE_ORIGINAL
_INT4_GROUPS = (16, 32, 64, 128)


def obstacle(config: dict[str, Any]) -> str | None:
    """Why Easel cannot run it, in words that go on from the checkpoint's name."""
    if "bits" in (config.get("quantization") or {}):
        return f"is quantised for MLX. {USE_THE_ORIGINAL}"
    if config.get("model_type") != "diffusion_gemma":
        return f"is a {config.get('model_type')!r} model, not 'diffusion_gemma'"
    if feature := _unsupported_feature(config):
        return f"has {feature}, which Easel cannot run"
    if quantization := _unsupported_quantization(config.get("quantization_config") or {}):
        return f"has {quantization}. {_FORMATS}"
    return None


def narrowest_format(described: dict[str, Any]) -> str:
    """Of a `quantization_config`, or of the `quantization` in modelopt's own file. That is the experts' format."""
    named = {_format_of(weights) for weights in _group_weights(described)} | {_algorithm(described).lower()}
    return next((name for name in ("nvfp4", "int4", "fp8") if name in named), "plain")


def _unsupported_feature(config: dict[str, Any]) -> str | None:
    text = config.get("text_config") or {}
    ropes = [rope.get("rope_type") for rope in (text.get("rope_parameters") or {}).values() if isinstance(rope, dict)]
    activation = text.get("hidden_activation", "gelu_pytorch_tanh")
    features = {
        "untied embeddings and encoder weights": config.get("tie_word_embeddings") is False,
        "attention biases": text.get("attention_bias"),
        "a bidirectional encoder": text.get("use_bidirectional_attention") == "all",
        "rotary frequencies that change with length": "dynamic" in ropes or "longrope" in ropes,
        f"the activation {activation}": activation != "gelu_pytorch_tanh",
    }
    return next((name for name, present in features.items() if present), None)


def _unsupported_quantization(described: dict[str, Any]) -> str | None:
    method, algorithm = described.get("quant_method"), _algorithm(described)
    if algorithm:
        return None if algorithm in ("NVFP4", "FP8") else f"modelopt's {algorithm} quantization"
    if described and method != "compressed-tensors":
        return f"{method} quantization"
    if described.get("transform_config"):
        return "weights that were rotated for quantization"
    for weights in _group_weights(described):
        if _format_of(weights) is None:
            kind = f"{weights.get('num_bits')}-bit {weights.get('type')} by {weights.get('strategy')}"
            size = f" of {weights['group_size']}" if weights.get("group_size") else ""
            symmetry = "" if weights.get("symmetric", True) else "asymmetric "
            return f"compressed-tensors quantization to {symmetry}{kind}{size}"
    return None


def _algorithm(described: dict[str, Any]) -> str:
    """modelopt's, which may be nested. Easel never quantises activations to 4 bits, so W4A16 is the same to it."""
    named = (described.get("quantization") or described).get("quant_algo") or ""
    return str(named).upper().removeprefix("W4A16_")


def _group_weights(described: dict[str, Any]) -> list[dict[str, Any]]:
    return [group["weights"] for group in (described.get("config_groups") or {}).values() if group.get("weights")]


def _format_of(weights: dict[str, Any]) -> str | None:
    kind, group = (weights.get("num_bits"), weights.get("type")), weights.get("group_size")
    if kind == (8, "float") and weights.get("strategy") in ("channel", "tensor"):
        return "fp8"
    if kind == (4, "float") and group == 16:
        return "nvfp4"
    return "int4" if kind == (4, "int") and group in _INT4_GROUPS and weights.get("symmetric", True) else None
