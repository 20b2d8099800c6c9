"""Find a checkpoint's files, and read the facts about it that need no weights."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from serve_app.checkpoints import adapter, hub, quantization, shards, support
from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.footprint import Footprint
from serve_app.checkpoints.formats import FORMATS, NEEDS_CALIBRATION
from serve_app.checkpoints.repository import Repository
from serve_app.errors import StartupError

PUBLISHED_MODEL = "google/diffusiongemma-26B-A4B-it"
DEMO_MODEL = "easel-demo"
_DEMO_FOLDER = Path(__file__).parents[1] / "demo" / DEMO_MODEL
_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_SHIPPED_MAX_NEW_TOKENS = 256
_TOOL_STOP = "<|tool_response>"


@dataclass(frozen=True)
class ModelInfo:
    context_length: int
    canvas_length: int
    vocabulary_size: int
    stop_tokens: tuple[int, ...]
    pad_token: int
    parameters: int  # roughly
    max_new_tokens: int | None  # only if the checkpoint's owner changed it


@dataclass(frozen=True)
class Checkpoint:
    """`model` is a folder, a hub id or the demo's name."""

    model: str
    config_dir: str | None = None
    revision: str | None = None
    adapters: tuple[Adapter, ...] = ()

    @property
    def repository(self) -> Repository:
        if self.model == DEMO_MODEL:
            return Repository(str(_DEMO_FOLDER), self.revision)
        return Repository(self.model, self.revision)

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def has_weights_here(self) -> bool:
        return bool(self.repository.folder) or shards.is_downloaded(self.repository)

    def pinned(self) -> "Checkpoint":
        """With absolute paths and commits, so that a replica gets the same files wherever and whenever it starts."""
        repository = self.repository.pinned(_CONFIG, shards.INDEX)
        model = self.model if self.model == DEMO_MODEL else repository.location
        return Checkpoint(
            model,
            self.config_dir and str(Path(self.config_dir).expanduser().absolute()),
            repository.revision,
            tuple(each.pinned() for each in self.adapters),
        )

    def find(self, name: str) -> Path | None:
        if self.config_dir:
            overrides = Path(self.config_dir).expanduser()
            if not overrides.is_dir():
                raise StartupError(f"config_dir: {self.config_dir} is not a folder")
            if (overrides / name).is_file():
                return overrides / name
        repository = self.repository
        # A cache does not note the files that a download did not list, and must still serve on a closed network.
        # The generation config is too costly to guess about: it has the sampler's settings.
        uncached = not repository.folder and not repository.at_hand(name)
        may_guess = uncached and (name != _GENERATION_CONFIG or hub.is_offline()) and shards.is_downloaded(repository)
        return repository.find(name, presume_missing=may_guess)

    def file(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise self.repository.error(f"has no {name}. Download it, or put one in config_dir")
        return path

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        if required:
            return self.repository.read_json(self.file(name))
        return self.repository.read_json(self.find(name))

    def tensor_files(self) -> dict[str, Path]:
        """Each tensor's file. Downloads the weights of a hub id, unless they are cached."""
        self._refuse_an_adapter_beside()
        return shards.locate_tensors(self.repository)

    def weights_folder(self) -> Path:
        return next(iter(self.tensor_files().values())).parent

    def check(self) -> None:
        """Raise now, in one line, what would otherwise fail in a replica. It downloads no weights."""
        self.model_info()
        self.expert_format()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            self.file(name)
        self._refuse_an_adapter_beside()
        if self.has_weights_here:
            self.tensor_files()
        else:
            shards.check_index(self.repository)
        for each in self.adapters:
            each.check(self._base_names)

    def checked_adapter(self, name: str, source: str) -> Adapter:
        """One that is to be loaded later. As in `check`, its tensors' shapes are left to the engine."""
        found = Adapter.of(name, source).pinned()
        found.check(self._base_names)
        return found

    @property
    def _base_names(self) -> list[str]:
        return [self.name, self.config().get("_name_or_path") or self.name]

    def config(self) -> dict[str, Any]:
        if not self.find(_CONFIG):
            self._explain_no_config()
        config = self.json(_CONFIG)
        if obstacle := support.obstacle(config):
            raise self.repository.error(obstacle)
        return config

    def model_info(self) -> ModelInfo:
        config = self.config()
        generation = self.json(_GENERATION_CONFIG, required=False)
        try:
            text = config["text_config"]
            stops = generation.get("eos_token_id") or config.get("eos_token_id") or text["eos_token_id"]
            if not isinstance(stops, list):
                stops = [stops]
            limit = generation.get("max_new_tokens")
            if limit == _SHIPPED_MAX_NEW_TOKENS:
                limit = None
            return ModelInfo(
                context_length=text["max_position_embeddings"],
                canvas_length=config["canvas_length"],
                vocabulary_size=text["vocab_size"],
                stop_tokens=self._with_the_tool_stop(stops),
                pad_token=generation.get("pad_token_id") or 0,
                parameters=Footprint.of(config).parameters,
                max_new_tokens=limit,
            )
        except (KeyError, TypeError) as error:
            raise StartupError(f"model: config.json has a missing or wrong entry: {error}") from None

    def _with_the_tool_stop(self, stops: list[int]) -> tuple[int, ...]:
        """A re-saved checkpoint may have lost it, and the model would then write its own tool results."""
        if path := self.find("tokenizer.json"):
            added = _added_tokens(self.repository, path, path.stat().st_mtime_ns)
            if _TOOL_STOP in added:
                stops = [*stops, added[_TOOL_STOP]]
        return tuple(dict.fromkeys(stops))

    def expert_format(self) -> str:
        described = self.config().get("quantization_config")
        try:
            return quantization.expert_format(described or self.json("hf_quant_config.json", required=False))
        except quantization.UnsupportedQuantization as error:
            *others, last = (format.label for format in FORMATS.values())
            readable = f"Easel reads {', '.join(others)} and {last}"
            raise self.repository.error(f"has {error}. {readable}. {shards.USE_THE_ORIGINAL}") from None

    def dtype(self) -> str:
        """The published int4 has its other tensors in float16, in which this model's activations may overflow."""
        config = self.config()
        stored = str(config.get("dtype") or config.get("torch_dtype") or "auto").removeprefix("torch.")
        if stored == "auto":
            return "bfloat16"
        if stored not in ("bfloat16", "float16", "float32"):
            raise self.repository.error(f"has the dtype {stored} in {_CONFIG}. Make it bfloat16, float16 or float32")
        if stored == "float16" and FORMATS[self.expert_format()].is_packed:
            return "bfloat16"
        return stored

    def require_nvfp4(self) -> None:
        """For `fp4_activations`. Whether it has the scales too shows only in its weights."""
        if self.expert_format() != "nvfp4":
            raise StartupError(f"{NEEDS_CALIBRATION}, and {self.name} is not one")

    def footprint(self) -> Footprint:
        self.model_info()
        footprint = replace(Footprint.of(self.config()), dtype=self.dtype(), expert_format=self.expert_format())
        if footprint.expert_format == "plain":
            return footprint
        return replace(footprint, stored_bytes=shards.stored_bytes(self.repository))

    def tokenizer_info(self) -> dict[str, Any]:
        config = self.json("tokenizer_config.json")
        if template := self.find("chat_template.jinja"):
            config["chat_template"] = template.read_text(encoding="utf-8-sig")
        return config

    def image_settings(self) -> dict[str, Any]:
        nested = self.json("processor_config.json", required=False).get("image_processor")
        return nested or self.json("preprocessor_config.json", required=False)

    def _explain_no_config(self) -> None:
        if self.find(adapter.CONFIG):
            raise self._is_an_adapter()
        if foreign := shards.foreign_weights(self.repository):
            raise self.repository.error(f"has no {_CONFIG}. {foreign}")
        if not self.repository.folder:  # A mirror says the same of a repository that it lacks.
            raise self.repository.error(f"has no {_CONFIG} on the hub. Check the name, and that any mirror has it")

    def _refuse_an_adapter_beside(self) -> None:
        """transformers would apply it, so to serve the weights without it would be a surprise."""
        path = replace(self, config_dir=None).find(adapter.CONFIG)  # A fine-tune's folder may lend its tokenizer.
        if path is None or any(path.samefile(each.repository.find(adapter.CONFIG) or ".") for each in self.adapters):
            return
        if not shards.shard_names(self.repository):
            raise self._is_an_adapter()
        raise self.repository.error(
            f"has a LoRA adapter beside its weights. To serve it, list {self.model} in adapters too. "
            f"If it is merged already, remove {adapter.CONFIG}"
        )

    def _is_an_adapter(self) -> StartupError:
        return self.repository.error("is a LoRA adapter, not a model. Set model to its base, and list it in adapters")


@lru_cache(8)
def _added_tokens(repository: Repository, tokenizer_file: Path, modified: int) -> dict[str, int]:
    """Kept for as long as the file stays the same, since the published one has 32 MB."""
    return {token["content"]: token["id"] for token in repository.read_json(tokenizer_file).get("added_tokens", [])}
