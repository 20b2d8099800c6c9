"""Which model a replica serves. A job's token ids mean something only to a replica with the same fingerprint."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from serve_app.checkpoints import shards
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.settings.schema import VERSION, Settings

_SAMPLES = 256
_SAMPLE_BYTES = 4096
_DIGEST_LENGTH = 12


@dataclass(frozen=True)
class ModelVersion:
    checkpoint: Checkpoint
    settings: dict[str, Any]
    prompt_digest: str  # of the files and settings from which prompts are made
    weights_digest: str  # of where the model and its adapters are, of what they hold, and of the room for more
    adapter_digests: dict[str, str] = field(default_factory=dict)  # by name

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings) -> "ModelVersion":
        """From the files as they are now."""
        own = settings.model_dump(mode="json", include=Settings.names_with(VERSION))
        adapters = {each.name: each.digest() for each in checkpoint.adapters}
        weights = _located_digest(checkpoint, adapters, own)
        return cls(checkpoint, own, _prompt_digest(checkpoint, own), weights, adapters)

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

    def has_the_model_of(self, checkpoint: Checkpoint) -> bool:
        """Whether that checkpoint's own files are those of this version. Its adapters are not looked at."""
        prompts = _prompt_digest(checkpoint, self.settings)
        weights = _located_digest(checkpoint, self.adapter_digests, self.settings)
        return prompts == self.prompt_digest and weights == self.weights_digest


_JSON = TypeAdapter(ModelVersion)


def _prompt_digest(checkpoint: Checkpoint, settings: dict[str, Any]) -> str:
    configs = [checkpoint.config(), checkpoint.json("tokenizer_config.json"), checkpoint.image_settings()]
    described = json.dumps([*configs, repr(checkpoint.model_info()), settings["image_convention"]]).encode()
    return hashlib.sha256(described + checkpoint.file("tokenizer.json").read_bytes()).hexdigest()[:_DIGEST_LENGTH]


def _located_digest(checkpoint: Checkpoint, adapters: dict[str, str], settings: dict[str, Any]) -> str:
    room = settings["max_adapters"] and [settings["max_adapters"], settings["max_adapter_rank"]]
    model = [checkpoint.model, checkpoint.revision, weights_digest(checkpoint)]
    described = json.dumps([*model, adapters, room], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:_DIGEST_LENGTH]


def weights_digest(checkpoint: Checkpoint) -> str:
    """A commit names the hub's weights. A folder's are sampled, since reading them all takes minutes.

    The files of `easel batch` hold this digest, so it must not change from one release to the next.
    """
    repository = checkpoint.repository
    if not repository.folder:
        return f"{checkpoint.model}@{checkpoint.revision}"
    digest = hashlib.sha256()
    for name in sorted(shards.shard_names(repository)):
        digest.update(_sampled(repository.folder / name))
    return digest.hexdigest()


def _sampled(path: Path) -> bytes:
    size = path.stat().st_size
    samples = []
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            samples.append(file.read(_SAMPLE_BYTES))
    return b"".join(samples)
