"""Read the settings from the config file's `args` and from variables, and remember where each came from."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.errors import StartupError
from serve_app.settings.schema import Settings

PREFIX = "EASEL_"
SMALL_MODEL = 2_000_000_000  # parameters
# The variables of the single-file server that many users come from.
PLAIN_VARIABLES = {
    "MODEL_PATH": "model",
    "CONFIG_DIR": "config_dir",
    "SERVED_MODEL_NAME": "served_model_name",
    "MODEL_ALIASES": "model_aliases",
    "MODEL_OWNER": "model_owner",
    "MODEL_CREATED": "model_created",
    "DEFAULT_MAX_COMPLETION_TOKENS": "default_max_completion_tokens",
    "CORS_ALLOW_ORIGINS": "cors_allow_origins",
}
_OWN_VARIABLES = {PREFIX + name.upper(): name for name in Settings.model_fields}
_CLOSE_ENOUGH = 0.8
_SERVICE_VARIABLE = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP|SCTP)")


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    sources: dict[str, str]  # of the settings that differ from their default
    warnings: list[str]


def configure(args: Mapping[str, Any], environment: Mapping[str, str], flags: Mapping[str, Any] = {}) -> Configuration:
    """Flags win over EASEL_* variables, those over the plain ones, and those over `args`."""
    given = _given(args, "args")
    for variable, name in (PLAIN_VARIABLES | _OWN_VARIABLES).items():
        if value := environment.get(variable, "").strip():
            given[name] = value, variable
    given |= _given(flags, "the command line")
    sources = {name: source for name, (_, source) in given.items()}
    try:
        settings = Settings(**{name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]  # Its input is left out: it may be a key.
        subject = "".join(f"{name} (from {sources[str(name)]}): " for name in problem["loc"][:1])
        raise StartupError(subject + problem["msg"].removeprefix("Value error, ")) from None
    changed = {
        name: sources[name] for name in sources if getattr(settings, name) != Settings.model_fields[name].default
    }
    warnings = [_unknown(name, environment[name]) for name in _stray_variables(environment)]
    if changed.get("api_keys") == "args":
        warnings.append("Ray shows `args` in its dashboard and in `serve config`. Prefer api_keys_file.")
    return Configuration(settings, changed, warnings)


def named_checkpoint(settings: Settings, model: str) -> Checkpoint:
    adapters = tuple(Adapter.of(name, location) for name, location in settings.adapters.items())
    checkpoint = Checkpoint(model, settings.config_dir, settings.revision, adapters).pinned()
    checkpoint.check()
    if settings.fp4_activations:
        checkpoint.require_nvfp4()
    return checkpoint


def may_use_cpu(settings: Settings, checkpoint: Checkpoint) -> bool:
    return settings.device == "auto" and checkpoint.model_info().parameters < SMALL_MODEL


def _given(values: Mapping[str, Any], source: str) -> dict[str, tuple[Any, str]]:
    """Null and empty mean unset."""
    for name in map(str, values):
        if name not in Settings.model_fields:
            raise StartupError(f"{name} (from {source}) is not a setting. {_advice(name, list(Settings.model_fields))}")
    return {name: (value, source) for name, value in values.items() if value not in (None, "")}


def _stray_variables(environment: Mapping[str, str]) -> list[str]:
    return sorted(name for name in environment if name.startswith(PREFIX) and name not in _OWN_VARIABLES)


def _unknown(variable: str, value: str) -> str:
    """A near miss is an error, as it may leave a server without keys. Others are not: Kubernetes sets such names."""
    name = variable.removeprefix(PREFIX).lower()
    close = difflib.get_close_matches(name, Settings.model_fields, 1, _CLOSE_ENOUGH)
    if close and not is_from_kubernetes(variable, value):
        raise StartupError(f"{variable} is not a setting. Did you mean {PREFIX}{close[0].upper()}?")
    return f"{variable} is not a setting, and is ignored. {_advice(name, [])}"


def is_from_kubernetes(variable: str, value: str) -> bool:
    """Every pod gets such variables for each service, and Easel's services have names that start with easel."""
    return bool(_SERVICE_VARIABLE.search(variable)) or value.startswith(("tcp://", "udp://", "sctp://"))


def _advice(name: str, known: list[str]) -> str:
    if name in ("host", "port"):
        return "Set it under http_options, or pass it to `easel serve`."
    close = difflib.get_close_matches(name.lower(), known, 1)
    return f"Did you mean {close[0]}?" if close else "`easel config` lists them all."
