"""Find a checkpoint's files, and read the facts about it that need no weights."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from serve_app.errors import StartupError

PUBLISHED_MODEL = "google/diffusiongemma-26B-A4B-it"
DEMO_MODEL = "easel-demo"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHIPPED_MAX_NEW_TOKENS = 256


@dataclass(frozen=True)
class Facts:
    context_length: int
    canvas_length: int
    vocabulary_size: int
    stop_tokens: tuple[int, ...]
    parameters: int  # of the text stack, roughly
    max_new_tokens: int | None  # only if the checkpoint's owner changed it


@dataclass(frozen=True)
class Checkpoint:
    """`model` is a folder, a hub id or the demo's name. It is resolved on use, since nodes differ."""

    model: str
    config_dir: str | None = None

    @property
    def name(self) -> str:
        folder = self._folder()
        return folder.absolute().name if folder else self.model

    def find(self, name: str) -> Path | None:
        if self.config_dir:
            overrides = Path(self.config_dir).expanduser()
            if not overrides.is_dir():
                raise StartupError(f"config_dir: {self.config_dir} is not a folder")
            if (overrides / name).is_file():
                return overrides / name
        if folder := self._folder():
            return folder / name if (folder / name).is_file() else None
        return self._download(name)

    def file(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise StartupError(f"model: {self.model} has no {name}")
        return path

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        path = self.file(name) if required else self.find(name)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise StartupError(f"model: {name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"model: {name} does not hold a JSON object")
        return content

    def weights_folder(self) -> Path:
        """Downloads the weights of a hub id, unless they are cached."""
        return self._folder() or Path(snapshot_download(self.model, allow_patterns=["*.safetensors", "*.json"]))

    def check(self) -> None:
        """Raise now, in one line, what would otherwise fail in a replica."""
        self.facts()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            self.file(name)
        folder = self._folder()
        if folder and not any(folder.glob("*.safetensors")):
            raise StartupError(f"model: {self.model} has no .safetensors weights")

    def config(self) -> dict[str, Any]:
        config = self.json("config.json")
        if config.get("model_type") != "diffusion_gemma":
            raise StartupError(f"model: {self.model} is a {config.get('model_type')!r} model, not 'diffusion_gemma'")
        if unsupported := _unsupported_feature(config):
            raise StartupError(f"model: {self.model} has {unsupported}, which Easel cannot run")
        return config

    def facts(self) -> Facts:
        config, generation = self.config(), self.json("generation_config.json", required=False)
        try:
            text = config["text_config"]
            stops = generation.get("eos_token_id") or config.get("eos_token_id") or text["eos_token_id"]
            limit = generation.get("max_new_tokens")
            widths = text["num_experts"] * text["moe_intermediate_size"] + text["intermediate_size"]
            layer = 3 * widths + 3 * text["num_attention_heads"] * text["head_dim"]
            return Facts(
                context_length=text["max_position_embeddings"],
                canvas_length=config["canvas_length"],
                vocabulary_size=text["vocab_size"],
                stop_tokens=tuple(stops) if isinstance(stops, list) else (stops,),
                parameters=text["hidden_size"] * (text["vocab_size"] + text["num_hidden_layers"] * layer),
                max_new_tokens=None if limit == _SHIPPED_MAX_NEW_TOKENS else limit,
            )
        except (KeyError, TypeError) as error:
            raise StartupError(f"model: config.json has a missing or wrong entry: {error}") from None

    def image_settings(self) -> dict[str, Any]:
        nested = self.json("processor_config.json", required=False).get("image_processor")
        return nested or self.json("preprocessor_config.json", required=False)

    def _folder(self) -> Path | None:
        if self.model == DEMO_MODEL:
            return Path(__file__).parent / "demo" / DEMO_MODEL
        folder = Path(self.model).expanduser()
        if folder.is_dir():
            return folder
        if _HUB_ID.fullmatch(self.model):
            return None
        raise StartupError(f"model: {self.model} is not a folder, nor a hub id such as {PUBLISHED_MODEL}")

    def _download(self, name: str) -> Path | None:
        try:
            return Path(hf_hub_download(self.model, name))
        except Exception as error:
            # Offline, a cached checkpoint cannot tell an optional file that it lacks from one never fetched.
            unreachable = isinstance(error, LocalEntryNotFoundError) and name == "config.json"
            if isinstance(error, EntryNotFoundError) and not unreachable:
                return None
            cause = "the hub cannot be reached" if unreachable else f"the hub refused it ({type(error).__name__})"
            raise StartupError(f"model: {self.model} is not a folder and is not cached, and {cause}") from None


def _unsupported_feature(config: dict[str, Any]) -> str | None:
    text = config.get("text_config") or {}
    ropes = [rope.get("rope_type") for rope in (text.get("rope_parameters") or {}).values() if isinstance(rope, dict)]
    activation = text.get("hidden_activation", "gelu_pytorch_tanh")
    features = {
        "untied embeddings": config.get("tie_word_embeddings") is False,
        "attention biases": text.get("attention_bias"),
        "a bidirectional encoder": text.get("use_bidirectional_attention") == "all",
        "rotary frequencies that change with length": "dynamic" in ropes or "longrope" in ropes,
        f"the activation {activation}": activation != "gelu_pytorch_tanh",
    }
    found = next((name for name, present in features.items() if present), None)
    return found or _unsupported_quantization(config.get("quantization_config"))


def _unsupported_quantization(described: dict[str, Any] | None) -> str | None:
    if not described:
        return None
    if described.get("quant_method") != "compressed-tensors":
        return f"{described.get('quant_method')} quantization"
    for group in described.get("config_groups", {}).values():
        weights = group.get("weights") or {}
        bits, kind, strategy = weights.get("num_bits"), weights.get("type"), weights.get("strategy")
        if (bits, kind) != (8, "float") or strategy not in ("channel", "tensor"):
            return f"compressed-tensors quantization to {bits}-bit {kind} by {strategy}"
    return None
