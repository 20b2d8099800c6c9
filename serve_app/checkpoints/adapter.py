"""A LoRA adapter as PEFT saves it: which matrices it updates, in which of the model's two modes, and how strongly."""

import hashlib
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import deserialize

from serve_app.checkpoints.repository import HUB_ID, Repository
from serve_app.checkpoints.shards import tensor_names
from serve_app.errors import StartupError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
ENCODER = "encoder"
DECODER = "decoder"
MODES = (ENCODER, DECODER)
# TRL trains each mode's own adapter, though the weights under them are shared. NeMo trains one for both.
_STACKS = {"model.encoder.language_model": (ENCODER,), "model.decoder": (DECODER,), "model": MODES}
_TENSOR = re.compile(
    rf"(?:base_model\.model\.)?(?P<path>(?P<stack>{'|'.join(map(re.escape, _STACKS))})\.(?P<module>"
    r"layers\.\d+\.(?:self_attn\.[qkvo]_proj|router\.proj)|(?:layers\.\d+\.mlp|self_conditioning)\.(?:gate|up|down)_proj"
    r"))\.lora_(?P<factor>[AB])\.weight"
)
_REFUSED_OPTIONS = {
    "use_dora": "DoRA",
    "modules_to_save": "modules_to_save",
    "target_parameters": "target_parameters, which trains the experts",
    **{
        name: name for name in ("lora_bias", "trainable_token_indices", "layer_replication", "use_qalora", "use_bdlora")
    },
    **{name: name for name in ("alora_invocation_tokens", "arrow_config", "kasa_config")},
}
_REFUSED_TENSORS = {
    "experts": "the experts",
    "vision": "the vision tower",
    "lora_magnitude": "magnitudes, as DoRA does",
}
# The others change the base weights too.
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_VISION_FACTOR = re.compile(r"(?P<path>.*\.(?:vision_tower|embed_vision)\..*)\.lora_[AB]\.weight")
# A relative path has the form of a hub id. These are its usual beginnings.
_LOCAL_FOLDERS = ("base", "checkpoints", "data", "model", "models", "output", "outputs", "pretrained", "weights")
_WAY_OUT = "Easel applies plain LoRA to attention and the dense MLP"


@dataclass(frozen=True)
class Update:
    """`scale * B @ A` is added to one matrix."""

    module: str  # such as layers.0.self_attn.q_proj
    modes: tuple[str, ...]
    a: str  # the names of the two tensors
    b: str
    alpha: float
    rank_exponent: float

    @property
    def running_modes(self) -> set[str]:
        """Only a canvas is conditioned."""
        if self.module.startswith("self_conditioning"):
            return set(self.modes) - {ENCODER}
        return set(self.modes)

    def scale(self, rank: int) -> float:
        return self.alpha / rank**self.rank_exponent


@dataclass(frozen=True)
class Adapter:
    name: str
    repository: Repository

    @classmethod
    def of(cls, name: str, location: str) -> "Adapter":
        """A hub id, or a folder of the hub's cache, may end in `@revision`."""
        place, at, revision = location.rpartition("@")
        if not at or Path(location).expanduser().exists():
            place = location
            revision = ""
        return cls(name, Repository(place, revision or None, f"adapters: {name}"))

    def pinned(self) -> "Adapter":
        return replace(self, repository=self.repository.pinned(CONFIG))

    def weights_file(self) -> Path:
        if path := self.repository.find(WEIGHTS):
            return path
        raise self.repository.error(f"has no {WEIGHTS}. Save it again with peft's save_pretrained")

    def digest(self) -> str:
        """Of all its weights, and of its config, which scales them. Files of `easel batch` hold it, so it must last."""
        config = self.repository.read_json(self.repository.find(CONFIG))
        with self.weights_file().open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps(config, sort_keys=True).encode())
        return digest.hexdigest()

    def check(self, base_names: Collection[str]) -> None:
        """All but its tensors' shapes, which the loader checks."""
        config = self._config()
        named = str(config.get("base_model_name_or_path") or "")
        if _is_another_base(named, base_names):
            raise self.repository.error(
                f"was trained on another base, {named}. If that is this model, correct base_model_name_or_path"
            )
        self.updates()

    def updates(self) -> list[Update]:
        config = self._config()
        factors = dict[tuple[str, str, str], dict[str, str]]()
        for name in self._without_untrained_vision(tensor_names(self.repository, self.weights_file())):
            match = _TENSOR.fullmatch(name)
            if not match:
                raise self._unknown_tensor(name)
            matrix = match["path"], match["stack"], match["module"]
            factors.setdefault(matrix, {})[match["factor"]] = name
        if not factors:
            raise self.repository.error("holds no tensors. Save it again")
        updates = []
        exponent = 0.5 if config.get("use_rslora") else 1
        for (path, stack, module), names in factors.items():
            if len(names) < 2:
                raise self.repository.error(f"has only one of lora_A and lora_B for {path}. Save it again")
            updates.append(Update(module, _STACKS[stack], names["A"], names["B"], self._alpha(config, path), exponent))
        targets = [(update.module, mode) for update in updates for mode in update.modes]
        if len(set(targets)) < len(targets):
            raise self.repository.error("updates a matrix twice, under two names. Save it again")
        return updates

    def _without_untrained_vision(self, names: list[str]) -> list[str]:
        """`all-linear` wraps the vision tower too. Training on text leaves one factor of each update there at zero."""
        paths = {}
        for name in names:
            if match := _VISION_FACTOR.fullmatch(name):
                paths[name] = match["path"]
        if not paths:
            return names
        tensors = deserialize(self.weights_file().read_bytes())  # as bytes, since NumPy has no bfloat16
        untrained = {paths[name] for name, tensor in tensors if name in paths and not any(tensor["data"])}
        return [name for name in names if paths.get(name) not in untrained]

    def _config(self) -> dict[str, Any]:
        path = self.repository.find(CONFIG)
        if path is None:
            raise self.repository.error(f"has no {CONFIG}. Name a folder that peft's save_pretrained wrote")
        config = self.repository.read_json(path)
        kind = str(config.get("peft_type", "LORA"))
        initialisation = str(config.get("init_lora_weights", True))
        used = {label: config.get(option) for option, label in _REFUSED_OPTIONS.items()} | {
            f"{kind} and not LoRA": kind.upper() != "LORA",
            "trained biases": config.get("bias") not in (None, "none"),
            f"{initialisation}, which changes the base weights": initialisation.lower() not in _PLAIN_INITIALISATIONS,
        }
        for label, is_used in used.items():
            if is_used:
                raise self.repository.error(f"uses {label}. {_WAY_OUT}")
        return config

    def _alpha(self, config: dict[str, Any], path: str) -> float:
        try:
            patterns = (config.get("alpha_pattern") or {}).items()
            matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path))
            alpha = float(next(matching, config["lora_alpha"]))
        except (KeyError, TypeError, ValueError, AttributeError, re.error):
            alpha = math.nan
        if not math.isfinite(alpha):
            raise self.repository.error(f"needs a number as lora_alpha, and in any alpha_pattern, in {CONFIG}")
        return alpha

    def _unknown_tensor(self, name: str) -> StartupError:
        problem = "was trained on another base, or trains more than LoRA does"
        for word, part in _REFUSED_TENSORS.items():
            if word in name:
                problem = f"trains {part}"
                break
        return self.repository.error(f"{problem} ({name}). {_WAY_OUT}")


def _is_another_base(named: str, base_names: Collection[str]) -> bool:
    """Gemma 4 has the same shapes, so only the name can tell. A folder of the machine that trained it tells nothing.

    Any DiffusionGemma passes, since an adapter suits the mirrors and the quantised copies of its base.
    """
    spelt = re.sub("[^a-z]", "", named.lower())
    known = {Path(name).name.lower() for name in base_names}
    if "diffusiongemma" in spelt or Path(named).name.lower() in known:
        return False
    is_on_hub = HUB_ID.fullmatch(named) and Path(named).parts[0].lower() not in _LOCAL_FOLDERS
    return bool(is_on_hub or re.search(r"gemma-?\d", Path(named).name.lower()))
