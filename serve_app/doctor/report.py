"""The checks as lines to read, or as JSON that is safe to paste into a bug report."""

import json
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from serve_app.machine.checks import Check
from serve_app.model_files.repository import HUB_ID
from serve_app.settings import Settings
from serve_app.versions import versions_of

_PACKAGES = ("easel-serve", "torch", "triton", "cuda-bindings", "transformers", "ray")
_URL = re.compile(r"\w+://\S+")
_PATH = re.compile(r"(?<![\w/])(?:~|\.{1,2})?/[^\s'\"`,:;()]+")


def as_line(check: Check) -> str:
    return f"{'ok' if check.ok else 'FAIL':<5} {check.name:<9} {check.detail}."


def as_json(checks: Iterable[Check], settings: Settings | None) -> str:
    public = [asdict(replace(check, detail=_without_places(check.detail, settings))) for check in checks]
    versions = {"python": platform.python_version(), **versions_of(_PACKAGES)}
    return json.dumps({"checks": public, "versions": versions, "platform": platform.platform()}, indent=2)


def _without_places(text: str, settings: Settings | None) -> str:
    """Errors quote folders, and URLs that may hold a password. A folder from the settings may have spaces."""
    given = [settings.model, settings.config_dir, *settings.adapters.values()] if settings else []
    for place in filter(None, given):
        path = Path(place).expanduser()
        if path.exists() or (len(path.parts) > 1 and not HUB_ID.fullmatch(place)):
            text = text.replace(str(path.absolute()), "<path>")
            text = text.replace(place, "<path>") if "/" in place else text
    return _PATH.sub("<path>", _URL.sub("<url>", text))
