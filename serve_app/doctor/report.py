"""The checks as lines to read, or as JSON that is safe to paste into a bug report."""

import json
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from serve_app.checkpoints.checkpoint import DEMO_MODEL, PUBLISHED_MODEL
from serve_app.checkpoints.repository import Repository
from serve_app.machine.checks import Check
from serve_app.settings.schema import Settings
from serve_app.utils.versions import versions_of

_PACKAGES = ("easel-serve", "torch", "triton", "cuda-bindings", "transformers", "ray")
_URL = re.compile(r"\w+://\S+")
_PATH = re.compile(r"(?<![\w/])(?:~|\.{1,2})?/[^\s'\"`,:;()]+")


def as_line(check: Check) -> str:
    verdict = "ok" if check.ok else "FAIL"
    return f"{verdict:<5} {check.name:<9} {check.detail}."


def as_json(checks: Iterable[Check], settings: Settings | None, host: str) -> str:
    public = [asdict(replace(check, detail=_public(check.detail, settings, host))) for check in checks]
    versions = {"python": platform.python_version(), **versions_of(_PACKAGES)}
    return json.dumps({"checks": public, "versions": versions, "platform": platform.platform()}, indent=2)


def _public(text: str, settings: Settings | None, host: str) -> str:
    """Errors quote folders, and URLs that may hold a password. Even a model's name may be private."""
    if settings is None:  # The message quotes what was typed, which may be a key.
        return "a setting is wrong. Run `easel doctor` without `--json` to see which"
    given = [settings.model, settings.config_dir, settings.api_keys_file, *settings.adapters.values()]
    for place in filter(None, given):
        if place not in (PUBLISHED_MODEL, DEMO_MODEL):
            path = Path(place).expanduser().absolute()
            for spelling in (str(path), place, Repository(place).name):
                text = re.sub(rf"(?<![\w-]){re.escape(spelling)}(?![\w-])", "<private>", text)
    text = text.replace(f"{host}:", "<host>:")
    text = _URL.sub("<private>", text)
    return _PATH.sub("<private>", text)
