"""Read a file of requests in OpenAI's batch format, a line at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
CustomId = str | int | None  # A bad line may have none.


class BatchError(Exception):
    """The run cannot start or go on. The message is one line that names the cause."""


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: CustomId = None
    url: str = ""
    body: Any = None
    problem: str | None = None
    digest: str | None = None  # of the request and the model, once that is known
    expected: Any = None  # for `easel compare`


def read_requests(path: Path) -> Iterator[Line]:
    seen: dict[CustomId, int] = {}
    for number, text in numbered_lines(path):
        line = _parsed(number, text)
        if line.custom_id is not None and not line.problem:
            first = seen.setdefault(line.custom_id, number)
            if first != number:
                line = Line(number, line.custom_id, problem=f"line {first} has the same custom_id")
        yield line


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank. PowerShell saves UTF-16, and Notepad may add a byte order mark."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if text := line.lstrip("\ufeff").strip():
                    yield number, text
    except (OSError, UnicodeError) as error:
        raise BatchError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None


def _parsed(number: int, text: str) -> Line:
    try:
        row = json.loads(text.encode(), strict=False)
    except UnicodeError:
        return Line(number, problem="it is not UTF-8. Save the file as UTF-8")
    except json.JSONDecodeError as error:
        return Line(number, problem=f"it is not valid JSON: {error.msg} at column {error.colno}")
    except (ValueError, RecursionError):
        return Line(number, problem="it is not valid JSON: it is too deep or too long")
    if not isinstance(row, dict) or type(row.get("custom_id")) not in (str, int):
        return Line(number, problem="it must be a JSON object with a custom_id, a url and a body")
    custom_id = row["custom_id"]
    if str(row.get("method") or "POST").strip().upper() != "POST":
        return Line(number, custom_id, problem="its method must be POST")
    url = _route(str(row.get("url")))
    if url not in ROUTES:
        return Line(number, custom_id, problem=f"its url must be one of {', '.join(ROUTES)}")
    if not isinstance(row.get("body"), dict):
        return Line(number, custom_id, problem="its body must be a JSON object")
    return Line(number, custom_id, url, row["body"], expected=row.get("expected"))


def _route(url: str) -> str:
    """Azure's files leave out /v1."""
    return "/v1/" + url.strip().lower().strip("/").removeprefix("v1/")
