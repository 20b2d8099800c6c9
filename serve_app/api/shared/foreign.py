"""What the model is told of the parts and items that only another server understands."""

import json
import re
from typing import Any

from serve_app.api.shared.by_type import Other
from serve_app.api.shared.files import unshown
from serve_app.conversation import JsonObject, Text

_FOR_SERVERS = {"cache_control", "prompt_cache_breakpoint", "fingerprint", "signature"}
_MAY_HOLD_BYTES = {"data", "base64", "blob"}
_BASE64 = re.compile(r"[A-Za-z0-9+/=]{64,}")
_DATA_URL = re.compile(r"data:[^\s,]{0,100};base64,")


def foreign_part(entry: Other) -> Text:
    """A part of an unknown type, described in text.

    In the newest turn it is refused instead, since its type may be a slip, and the answer may depend on it.
    """
    if "audio" in entry.type or "video" in entry.type:
        line = unshown("", entry.type).text
    else:
        line = describe(entry.type, entry.fields)
    return Text(line, f"The type {entry.type[:60]!r} is not supported: the model reads text, still images and PDFs.")


def describe(kind: str, fields: JsonObject) -> str:
    shown = readable(fields)
    if not shown:
        return f"[{kind}]"
    return f"[{kind}: {json.dumps(shown, ensure_ascii=False)}]"


def readable(value: Any, key: str = "") -> Any:
    """The value without ciphertext and encoded files, which would fill the context and tell the model nothing."""
    if isinstance(value, dict):
        return {name: readable(each, name) for name, each in value.items() if name not in _FOR_SERVERS}
    if isinstance(value, list):
        return [readable(each, key) for each in value]
    if not isinstance(value, str):
        return value
    if key.startswith("encrypted_"):
        return "(encrypted)"
    if _DATA_URL.match(value) or (key in _MAY_HOLD_BYTES and _BASE64.fullmatch(value)):
        return "(a file that cannot be shown)"
    return value
