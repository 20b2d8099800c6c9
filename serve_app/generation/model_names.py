"""What a request's `model` chooses: an adapter, and a decoding. A slip in a name must not get another model."""

from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import get_args

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.errors import ModelNotFound
from serve_app.jobs import Decoding
from serve_app.settings.schema import Settings

_DECODINGS: tuple[Decoding, ...] = get_args(Decoding)
_NEAR_MISS = 0.7
_SHORTEST_ABBREVIATION = 4
_LONGEST_NAME = 256


def split_model_name(model: str) -> tuple[str, Decoding | None]:
    """Some agents can set nothing but the model's name, so it may end in `:causal` or `:diffusion`."""
    name, colon, suffix = model.strip().rpartition(":")
    for decoding in _DECODINGS:
        if colon and suffix.lower() == decoding:
            return name, decoding
    return model.strip(), None


def served_name(settings: Settings, checkpoint: Checkpoint) -> str:
    """A toy's replies must not pass for the real model's."""
    if settings.served_model_name:
        return settings.served_model_name
    return DEMO_MODEL if checkpoint.model == DEMO_MODEL else "gemma"


class ModelNames:
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self._patterns = [alias.casefold() for alias in settings.model_aliases if "*" in alias]
        aliases = [alias for alias in settings.model_aliases if "*" not in alias]
        own = [served_name(settings, checkpoint), checkpoint.name]
        self.listed = list(dict.fromkeys([*own, *aliases, *settings.adapters]))
        self._folded = {name.casefold() for name in self.listed}
        self._adapters = {name.casefold(): name for name in settings.adapters}

    def is_known(self, model: str) -> bool:
        names = _readings(model)
        # Only `*` is special, since agents' names have brackets, as in claude-opus[1m].
        patterns = (pattern.replace("[", "[[]").replace("?", "[?]") for pattern in self._patterns)
        return not self._folded.isdisjoint(names) or any(fnmatchcase(names[-1], pattern) for pattern in patterns)

    def adapter_for(self, model: str) -> str | None:
        """Without adapters there is only one model to get, so the names that agents send will do."""
        whole, without_suffix = _readings(model)
        if self._folded.isdisjoint([whole, without_suffix]) and (meant := _nearly_a_decoding(without_suffix)):
            raise ModelNotFound(
                f"There is no model {model[:100]!r}. To choose that decoding, end its name in :{meant}."
            )
        if self._adapters and without_suffix and not self.is_known(model):
            raise self.not_found(model)
        return self._adapters.get(whole) or self._adapters.get(without_suffix)

    def not_found(self, model: str) -> ModelNotFound:
        names = ", ".join([*self.listed, *self._patterns])
        return ModelNotFound(f"There is no model {model[:100]!r}. This server has: {names}.")


def _readings(model: str) -> tuple[str, str]:
    model = model.strip()[-_LONGEST_NAME:].casefold()
    return model, split_model_name(model)[0]


def _nearly_a_decoding(name: str) -> str | None:
    for tag in map(str.strip, name.split(":")[1:]):
        begun = [each for each in _DECODINGS if len(tag) >= _SHORTEST_ABBREVIATION and each.startswith(tag)]
        if near := begun or get_close_matches(tag, _DECODINGS, 1, _NEAR_MISS):
            return near[0]
    return None
