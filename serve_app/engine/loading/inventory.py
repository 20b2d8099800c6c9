"""Account for every stored tensor before any is loaded. One that went unread would change the model in silence."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from serve_app.checkpoints.formats import FORMATS
from serve_app.errors import StartupError

_DECODER = "model.decoder."
_ENCODER = "model.encoder.language_model."
_QUANTIZED_NAMES = [name for format in FORMATS.values() for name in format.told_by + format.other_tensors]
_QUANTIZED_PART = re.compile(rf"\.({'|'.join(_QUANTIZED_NAMES)})$")
_SINGLE_EXPERT = re.compile(r"experts\.(?P<number>\d+)\.(?P<part>gate|up|down)_proj\.weight$")
_FUSED_EXPERTS = {"gate": "experts.gate_up_proj", "up": "experts.gate_up_proj", "down": "experts.down_proj"}
_INPUT_SCALE = re.compile(r"\.input_(global_)?scale$")
# For quantising activations or the cache, which gives the same model less exactly; or known from the config.
_NOT_NEEDED = re.compile(r"[._]((input|output)_(global_scale|scale|zero_point)|[qkv]_scale|weight_shape|inv_freq)$")


class Inventory(Mapping[str, Tensor]):
    """The stored tensors, with each tied one under the decoder's name."""

    def __init__(self, stored: Mapping[str, Tensor], expected: Mapping[str, Sequence[int]]) -> None:
        self._stored = stored
        prefix = "" if any(name.startswith("model.") for name in stored) else "model."  # saved without its head
        self._names = {prefix + name: name for name in stored if not _is_unneeded(name, stored)}
        for name in _unquantized_copies(self._names):
            del self._names[name]
        own_modules = {name.rpartition(".")[0] for name in self._names}
        for name in [name for name in self._names if _twin_of(name) != name]:
            self._merge(name, _twin_of(name), own_modules)
        unknown = [name for name in self._names if _described_as(name) not in expected]
        if unknown:
            raise StartupError(f"model: the weights have a tensor {min(unknown)}{_explain(min(unknown))}")
        self._check_single_experts(expected)
        self._names |= {_twin_of(prefix + name): name for name in stored if _INPUT_SCALE.search(name)}  # optional

    def __getitem__(self, name: str) -> Tensor:
        return self._stored[self._names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _check_single_experts(self, expected: Mapping[str, Sequence[int]]) -> None:
        for name in self._names:
            match = _SINGLE_EXPERT.search(_QUANTIZED_PART.sub(".weight", name))
            if not match:
                continue
            fused = _described_as(name)
            if fused in self._names:
                raise StartupError(f"model: the weights have both {fused} and {name}. Remove the older file")
            if int(match["number"]) >= expected[fused][0]:
                raise StartupError(f"model: the weights have a tensor {name}{_explain(name)}")

    def _merge(self, name: str, twin: str, own_modules: Collection[str]) -> None:
        if twin.rpartition(".")[0] not in own_modules:
            self._names[twin] = self._names[name]
        elif twin not in self or not _are_equal(self[name], self[twin]):
            raise StartupError(
                f"model: the weights are not tied: {name} differs from {twin}, and Easel keeps one set for both. "
                "If a LoRA was merged into them, serve its base and list the LoRA in adapters"
            )
        del self._names[name]


def _is_unneeded(name: str, stored: Collection[str]) -> bool:
    module, _, part = name.rpartition(".")
    # Only integers can be asymmetric, but some tools store zeros for FP8 too.
    return bool(_NOT_NEEDED.search(name)) or (part == "weight_zero_point" and f"{module}.weight_packed" not in stored)


def _unquantized_copies(names: Collection[str]) -> list[str]:
    """Some exports keep the bf16 matrices beside the quantised ones, fused or under the encoder's name."""
    quantized = {_QUANTIZED_PART.sub(".weight", name) for name in names if _QUANTIZED_PART.search(name)}
    originals = {_twin_of(form) for name in quantized for form in (name, _described_as(name))}
    return [name for name in names if name not in quantized and _twin_of(name) in originals]


def _twin_of(name: str) -> str:
    if name.startswith(_ENCODER) and not name.endswith(".layer_scalar"):
        return _DECODER + name.removeprefix(_ENCODER)
    if name == "lm_head.weight":
        return f"{_DECODER}embed_tokens.weight"
    return name


def _described_as(name: str) -> str:
    """Its name in transformers' unquantised model."""
    plain = _QUANTIZED_PART.sub(".weight", name)
    return _SINGLE_EXPERT.sub(lambda match: _FUSED_EXPERTS[match["part"]], plain)


def _explain(name: str) -> str:
    if re.search(r"lora_|\.base_layer\.", name):
        return ", which is part of a LoRA. Serve its base, save the LoRA with peft, and list it in adapters"
    if name.endswith(("_zero_point", "_g_idx")):
        return ": asymmetric or reordered int4, which Easel cannot read. Name a symmetric int4 or an NVFP4 checkpoint"
    return " that config.json does not describe. Download both from one revision, and check any config_dir"


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.dtype != other.dtype:
        return torch.equal(one.float(), other.float())
    return one.shape == other.shape and torch.equal(_as_bytes(one), _as_bytes(other))


def _as_bytes(tensor: Tensor) -> Tensor:
    """torch cannot compare FP8."""
    return tensor.reshape(-1).view(torch.uint8)
