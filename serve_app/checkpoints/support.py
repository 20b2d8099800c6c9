"""What a checkpoint's config may ask for. This refuses early; the loader then goes by the tensors themselves."""

from typing import Any

from serve_app.checkpoints.shards import USE_THE_ORIGINAL


def obstacle(config: dict[str, Any]) -> str | None:
    """Why Easel cannot run it, in words that go on from the checkpoint's name."""
    if "bits" in (config.get("quantization") or {}):
        return f"is quantised for MLX. {USE_THE_ORIGINAL}"
    if config.get("model_type") != "diffusion_gemma":
        return f"is a {config.get('model_type')!r} model, not 'diffusion_gemma'"
    if feature := _unsupported_feature(config):
        return f"has {feature}, which Easel cannot run"
    return None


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
