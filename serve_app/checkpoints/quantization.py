"""Read a `quantization_config`. Exporters have many labels for the same tensors, and the loader goes by the tensors."""

from typing import Any

_FORMATS = ("nvfp4", "int4", "fp8")  # from the narrowest
_INT4_GROUPS = (16, 32, 64, 128)
# Easel never quantises activations by stored scales, so labels that differ only in those are the same to it.
_MODELOPT_FORMATS = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8"}
_PRESET_FORMATS = {
    "UNQUANTIZED": "plain",
    **dict.fromkeys(("FP8", "FP8_DYNAMIC"), "fp8"),
    **dict.fromkeys(("NVFP4", "NVFP4A16"), "nvfp4"),
    **dict.fromkeys(("W4A16", "W4A8", "W4A4", "W4AFP8"), "int4"),
}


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
    if algorithm := str(described.get("quant_algo") or "").upper():
        is_mixed = algorithm == "MIXED_PRECISION"
        return _mixed_format(described) if is_mixed else _modelopt_format(algorithm)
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
    if algorithm not in _MODELOPT_FORMATS:
        raise UnsupportedQuantization(f"modelopt's {algorithm} quantization")
    return _MODELOPT_FORMATS[algorithm]


def _mixed_format(described: dict[str, Any]) -> str:
    """The widest of the experts' formats, so that no estimate of memory is too low."""
    if not (layers := described.get("quantized_layers")):
        return _grouped_format(described) if described.get("config_groups") else _FORMATS[0]
    formats = {name: _modelopt_format(str(layer.get("quant_algo")).upper()) for name, layer in layers.items()}
    of_experts = {format for name, format in formats.items() if "experts" in name}
    return max(of_experts, key=_FORMATS.index, default="plain")


def _grouped_format(described: dict[str, Any]) -> str:
    """The narrowest, since the experts are what everyone quantises first."""
    if described.get("transform_config"):
        raise UnsupportedQuantization("weights that were rotated for quantization")
    named = {_group_format(name, group) for name, group in (described.get("config_groups") or {}).items()}
    return next((format for format in _FORMATS if format in named), "plain")


def _group_format(name: str, group: dict[str, Any] | list[str]) -> str:
    if isinstance(group, list):  # a preset's targets
        if name.upper() not in _PRESET_FORMATS:
            raise UnsupportedQuantization(f"compressed-tensors quantization to {name}")
        return _PRESET_FORMATS[name.upper()]
    return _weights_format(group["weights"]) if group.get("weights") else "plain"


def _weights_format(weights: dict[str, Any]) -> str:
    bits = weights.get("num_bits")
    kind = str(weights.get("type")).lower()
    group = weights.get("group_size")
    strategy = weights.get("strategy") or ("group" if group else "tensor")
    is_symmetric = weights.get("symmetric", True)
    if (bits, kind) == (8, "float") and strategy in ("channel", "tensor"):
        return "fp8"
    if (bits, kind) == (4, "float") and group == 16:
        return "nvfp4"
    if (bits, kind) == (4, "int") and group in _INT4_GROUPS and is_symmetric:
        return "int4"
    symmetry = "" if is_symmetric else "asymmetric "
    size = f" of {group}" if group else ""
    raise UnsupportedQuantization(f"compressed-tensors quantization to {symmetry}{bits}-bit {kind} by {strategy}{size}")
