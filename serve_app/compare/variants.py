"""The settings of each run. All are checked before the first starts, so that a typo costs no wait."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.errors import StartupError
from serve_app.machine.device import choose_device
from serve_app.settings.configuration import named_checkpoint
from serve_app.settings.schema import Settings

Configure = Callable[[Mapping[str, str]], Settings]  # The baseline's settings, with some changed.
_BEFORE_A_NAME = re.compile(r",(?=\s*[\w.-]+\s*=)")  # Other commas belong to a list.
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True)
class Variant:
    name: str
    changes: dict[str, Any]  # from the baseline
    settings: Settings
    checkpoint: Checkpoint
    device: str

    @property
    def description(self) -> str:
        changes = ", ".join(f"{name}={_spelt(value)}" for name, value in self.changes.items())
        return changes or self.checkpoint.name


def variants_of(tries: Sequence[str], configure: Configure) -> list[Variant]:
    """The baseline, and then one for each `--try`."""
    variants = [_variant("baseline", {}, configure)]
    for number, text in enumerate(tries, 1):
        try:
            variants.append(_variant(f"try {number}", parse_try(text), configure))
        except StartupError as error:
            raise StartupError(f"in try {number}, {error}") from None
    return variants


def parse_try(text: str) -> dict[str, str]:
    changes: dict[str, str] = {}
    name = ""
    for pair in _BEFORE_A_NAME.split(text.strip().strip(",")):
        given, equals, value = pair.partition("=")
        if not equals:
            raise StartupError(f"--try takes KEY=VALUE, and {pair[:_SHOWN_CHARACTERS]!r} has no value")
        key = given.strip().lower().replace("-", "_")
        if name == "adapters" and key not in Settings.model_fields:  # Its value is a list of such pairs.
            changes[name] += f",{pair}"
            continue
        if key in changes:
            raise StartupError(f"{key} is set twice. Give each value a --try of its own")
        name = key
        changes[name] = value.strip()
    return changes


def _variant(name: str, changes: Mapping[str, str], configure: Configure) -> Variant:
    settings = configure(changes)
    if not settings.model:
        raise StartupError("model is empty. Name a folder, a hub id or easel-demo")
    checkpoint = named_checkpoint(settings, settings.model)
    values = settings.model_dump(mode="json")
    shown = {key: values[key] if Settings.model_fields[key].repr else "(hidden)" for key in changes}
    return Variant(name, shown, settings, checkpoint, choose_device(checkpoint, settings))


def _spelt(value: Any) -> str:
    if value is None:
        return "(unset)"
    return str(value).lower() if isinstance(value, bool) else str(value)
