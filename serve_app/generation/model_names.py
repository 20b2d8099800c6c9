"""What a request's `model` chooses: an adapter, and a decoding. A slip in a name must not get another model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import get_args

from serve_app.checkpoints.adapter_set import AdapterSet, AdapterVersion
from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.errors import ModelNotFound, StartupError
from serve_app.jobs import Decoding
from serve_app.settings.schema import Settings

_DECODINGS: tuple[Decoding, ...] = get_args(Decoding)
_NEAR_MISS = 0.7
_SHORTEST_ABBREVIATION = 4
_LONGEST_NAME = 256
_LONGEST_ADAPTER_NAME = 200  # which leaves room for a suffix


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
        self.adapters = AdapterSet.of(checkpoint.adapters)  # replaced whenever one is loaded or unloaded
        self.keys_in_use: Counter[str] = Counter()
        self._has_adapters = bool(settings.adapters or settings.max_adapters)
        self._patterns = [alias.casefold() for alias in settings.model_aliases if "*" in alias]
        aliases = [alias for alias in settings.model_aliases if "*" not in alias]
        self._of_the_base = [served_name(settings, checkpoint), checkpoint.name, *aliases]

    @property
    def listed(self) -> list[str]:
        return list(dict.fromkeys([*self._of_the_base, *(version.name for version in self.adapters.serving)]))

    def is_known(self, model: str) -> bool:
        _, without_suffix = _readings(model)
        # Only `*` is special, since agents' names have brackets, as in claude-opus[1m].
        patterns = (pattern.replace("[", "[[]").replace("?", "[?]") for pattern in self._patterns)
        return self._is_listed(model) or any(fnmatchcase(without_suffix, pattern) for pattern in patterns)

    def adapter_for(self, model: str) -> AdapterVersion | None:
        """Without adapters there is only one model to get, so the names that agents send will do."""
        whole, without_suffix = _readings(model)
        if not self._is_listed(model) and (meant := _nearly_a_decoding(without_suffix)):
            raise ModelNotFound(
                f"There is no model {model[:100]!r}. To choose that decoding, end its name in :{meant}."
            )
        if self._has_adapters and without_suffix and not self.is_known(model):
            raise self.not_found(model)
        return self.adapters.named(whole) or self.adapters.named(without_suffix)

    @contextmanager
    def using(self, adapter: AdapterVersion) -> Iterator[None]:
        """Around a whole request, so that its version stays loaded between its jobs too."""
        self.keys_in_use[adapter.key] += 1
        try:
            yield
        finally:
            self.keys_in_use -= Counter([adapter.key])

    def check_new_adapter(self, name: str) -> None:
        """Raises unless a request could choose an adapter of this name, and nothing else by it."""
        if not name or name != name.strip() or not name.isprintable() or len(name) > _LONGEST_ADAPTER_NAME:
            rule = f"1 to {_LONGEST_ADAPTER_NAME} printable characters, with no space at either end"
            raise StartupError(f"{name[:_LONGEST_ADAPTER_NAME]!r} cannot name an adapter. A name has {rule}")
        if split_model_name(name)[1]:
            raise StartupError(f"{name} cannot name an adapter, since that ending chooses a decoding")
        if name.casefold() in map(str.casefold, self._of_the_base) and not self.adapters.named(name):
            raise StartupError(f"{name} cannot name an adapter, since it is a name of the model itself")

    def not_found(self, model: str) -> ModelNotFound:
        names = ", ".join([*self.listed, *self._patterns])
        return ModelNotFound(f"There is no model {model[:100]!r}. This server has: {names}.")

    def _is_listed(self, model: str) -> bool:
        return not set(_readings(model)).isdisjoint(map(str.casefold, self.listed))


def _readings(model: str) -> tuple[str, str]:
    model = model.strip()[-_LONGEST_NAME:].casefold()
    return model, split_model_name(model)[0]


def _nearly_a_decoding(name: str) -> str | None:
    for tag in map(str.strip, name.split(":")[1:]):
        begun = [each for each in _DECODINGS if len(tag) >= _SHORTEST_ABBREVIATION and each.startswith(tag)]
        if near := begun or get_close_matches(tag, _DECODINGS, 1, _NEAR_MISS):
            return near[0]
    return None
