"""Read a `quantization_config`. Exporters have many labels for the same tensors, and the loader goes by the tensors."""

from typing import Any

from serve_app.checkpoints.formats import FORMATS, NARROWEST_FIRST, WeightFormat

_BY_WIDTH = [format.name for format in NARROWEST_FIRST]


class UnsupportedQuantization(Exception):
    """The message is what the checkpoint has."""


def expert_format(described: dict[str, Any]) -> str:
    """`described` may also be modelopt's own file. Raises unless Easel can read every format that it names."""
    try:
        return _expert_format(described.get("quantization") or described)
    except (AttributeError, TypeError):
        raise UnsupportedQuantization("a quantization_config of a form that Easel does not know") from None


def _expert_format(described: dict[str, Any]) -> str:
    method = str(described.get("quant_method")).lower().replace("_", "-")
    algorithm = str(described.get("quant_algo") or "").upper()
    if algorithm == "MIXED_PRECISION":
        return _mixed_format(described)
    if algorithm:
        return _modelopt_format(algorithm)
    if method == "fp8":
        if described.get("weight_block_size"):
            raise UnsupportedQuantization("fp8 quantization with a scale for each block")
        return "fp8"
    if method == "compressed-tensors" or (method.startswith("modelopt") and described.get("config_groups")):
        return _grouped_format(described)
    if described and "quant_algo" not in described:  # That is null if modelopt has quantised only the KV cache.
        raise UnsupportedQuantization(f"{described.get('quant_method')} quantization")
    return "plain"


def _modelopt_format(algorithm: str) -> str:
    for format in FORMATS.values():
        if algorithm in format.modelopt_labels:
            return format.name
    raise UnsupportedQuantization(f"modelopt's {algorithm} quantization")


def _mixed_format(described: dict[str, Any]) -> str:
    """The widest of the experts' formats, so that no estimate of memory is too low."""
    layers = described.get("quantized_layers")
    if not layers and described.get("config_groups"):
        return _grouped_format(described)
    if not layers:
        return "nvfp4"
    formats = {name: _modelopt_format(str(layer.get("quant_algo")).upper()) for name, layer in layers.items()}
    of_experts = {format for name, format in formats.items() if "experts" in name}
    return max(of_experts, key=_BY_WIDTH.index, default="plain")


def _grouped_format(described: dict[str, Any]) -> str:
    """The narrowest, since the experts are what everyone quantises first."""
    if described.get("transform_config"):
        raise UnsupportedQuantization("weights that were rotated for quantization")
    named = {_group_format(name, group) for name, group in (described.get("config_groups") or {}).items()}
    return min(named - {"plain"}, key=_BY_WIDTH.index, default="plain")


def _group_format(name: str, group: dict[str, Any] | list[str]) -> str:
    if isinstance(group, list):  # a preset's targets
        return _preset_format(name)
    if not group.get("weights"):
        return "plain"
    return _weights_format(group["weights"])


def _preset_format(preset: str) -> str:
    for format in FORMATS.values():
        if preset.upper() in format.preset_labels:
            return format.name
    raise UnsupportedQuantization(f"compressed-tensors quantization to {preset}")


def _weights_format(weights: dict[str, Any]) -> str:
    bits = weights.get("num_bits")
    kind = str(weights.get("type")).lower()
    group = weights.get("group_size")
    usual_strategy = "group" if group else "tensor"
    strategy = weights.get("strategy") or usual_strategy
    is_symmetric = weights.get("symmetric", True)
    if is_symmetric or kind == "float":  # Only integers have a zero point.
        for format in NARROWEST_FIRST:
            if bits == format.bits and kind == format.number_type and _has_such_scales(format, strategy, group):
                return format.name
    found = f"{bits}-bit {kind} by {strategy}"
    if not is_symmetric:
        found = f"asymmetric {found}"
    if group:
        found += f" of {group}"
    raise UnsupportedQuantization(f"compressed-tensors quantization to {found}")


def _has_such_scales(format: WeightFormat, strategy: str, group: int | None) -> bool:
    if format.group_sizes:
        return group in format.group_sizes
    return strategy in ("channel", "tensor")
