"""Which model a replica serves. A job's token ids mean something only to a replica with the same fingerprint."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from serve_app.checkpoint import Checkpoint
from serve_app.model_files import shards
from serve_app.settings import Settings

# An ingress that serves another deploy's model takes these from that deploy, and keeps the rest of its own.
_MODEL_SETTINGS = {"model", "revision", "config_dir", "adapters", "dtype", "quantization", "image_convention"}
_MODEL_SETTINGS |= {
    "served_model_name",
    "model_aliases",
    "max_context_length",
    "dense_quantization",
    "sparse_conditioning",
}
_SAMPLES, _SAMPLE_BYTES = 256, 4096


@dataclass(frozen=True)
class ModelVersion:
    checkpoint: Checkpoint
    settings: dict[str, Any]
    prompt_digest: str  # of the files and settings from which prompts are made
    weights_digest: str

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings) -> "ModelVersion":
        """From the files as they are now, since a folder may have been overwritten since it was deployed."""
        own = settings.model_dump(mode="json", include=_MODEL_SETTINGS)
        return cls(checkpoint, own, _prompt_digest(checkpoint, own), _weights_digest(checkpoint))

    @classmethod
    def from_json(cls, value: Any) -> "ModelVersion":
        return _JSON.validate_python(value)

    def to_json(self) -> dict[str, Any]:
        return _JSON.dump_python(self, mode="json")

    @property
    def fingerprint(self) -> str:
        return f"{self.prompt_digest}-{self.weights_digest}"

    def as_read_here(self) -> "ModelVersion":
        """For an ingress, which reads no weights."""
        return replace(self, prompt_digest=_prompt_digest(self.checkpoint, self.settings))


_JSON = TypeAdapter(ModelVersion)


def _prompt_digest(checkpoint: Checkpoint, settings: dict[str, Any]) -> str:
    configs = [checkpoint.config(), checkpoint.json("tokenizer_config.json"), checkpoint.image_settings()]
    described = json.dumps([*configs, repr(checkpoint.facts()), settings["image_convention"]]).encode()
    return hashlib.sha256(described + checkpoint.file("tokenizer.json").read_bytes()).hexdigest()[:12]


def _weights_digest(checkpoint: Checkpoint) -> str:
    """A commit names the hub's weights. A folder's are sampled, since reading them all takes minutes."""
    repository = checkpoint.repository
    paths = [repository.folder / name for name in shards.shard_names(repository)] if repository.folder else []
    digest = hashlib.sha256(repr((checkpoint.model, checkpoint.revision, checkpoint.adapters)).encode())
    for path in [*paths, *(adapter.weights_file() for adapter in checkpoint.adapters)]:
        digest.update(_sampled(path))
    return digest.hexdigest()[:12]


def _sampled(path: Path) -> bytes:
    size, samples = path.stat().st_size, []
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            samples.append(file.read(_SAMPLE_BYTES))
    return b"".join(samples)
