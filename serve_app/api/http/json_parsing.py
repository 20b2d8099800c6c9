"""Parse a body's JSON in whatever encoding it came, and refuse what later code could not handle."""

import json
import math
from typing import Any, NoReturn

from serve_app.api.http.entry_counts import check_counts
from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest
from serve_app.utils.unicode import well_formed

MAX_JSON_DEPTH = 128
_TOO_DEEP = f"The body's JSON may be nested at most {MAX_JSON_DEPTH} deep."
_GZIP_MAGIC = b"\x1f\x8b"


def parse_object(body: bytes, charset: str | None) -> JsonObject:
    if body.startswith(_GZIP_MAGIC):
        raise InvalidRequest("The body is gzip, but has no `Content-Encoding: gzip` header.")
    try:
        value = json.loads(_decode(body, charset), parse_constant=_refuse_number, strict=False)
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP) from None
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.")
    check_counts(value)
    return _tidied(value, depth=1)


def _decode(body: bytes, charset: str | None) -> str:
    """A declared charset is often wrong, so it counts only for bytes that are not Unicode."""
    attempts = [(json.detect_encoding(body), "surrogatepass"), (charset or "utf-8", "strict")]
    for encoding, errors in attempts:
        try:
            return body.decode(encoding, errors)
        except (ValueError, LookupError):
            continue
    raise InvalidRequest("The body is not valid UTF-8, nor in the charset that its Content-Type names.")


def _tidied(value: Any, depth: int) -> Any:
    """Replaces lone surrogates, and refuses infinite numbers and deep nesting."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, float) and not math.isfinite(value):
        _refuse_number("a number this large")
    if isinstance(value, dict | list) and depth > MAX_JSON_DEPTH:
        raise InvalidRequest(_TOO_DEEP)
    if isinstance(value, dict):
        return {well_formed(key): _tidied(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_tidied(item, depth + 1) for item in value]
    return value


def _refuse_number(spelling: str) -> NoReturn:
    raise InvalidRequest(f"The body is not valid JSON: {spelling} is not allowed.")
