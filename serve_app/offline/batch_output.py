"""Write results in OpenAI's batch format. The file is also the record of what a crashed run has finished."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from serve_app.conversation import JsonObject, new_id
from serve_app.offline.batch_input import BatchError, Line, numbered_lines

_ROW_START = '{"id": "batch_req_'


def refused_row(line: Line) -> JsonObject:
    return _row(line, None, _error(line, "invalid_line", f"{line.problem}."))


def answered_row(line: Line, status: int, request_id: str, body: JsonObject) -> JsonObject:
    cause = body["error"] if status != 200 else None
    error = cause and _error(line, cause.get("code") or cause["type"], cause["message"])
    return _row(line, {"status_code": status, "request_id": request_id, "body": body}, error)


def keep_finished(path: Path) -> set[str | int]:
    """Returns the custom_ids that have succeeded. Failed rows go, to be tried again, and so does a half-written one."""
    finished: set[str | int] = set()
    if not path.exists():
        return finished
    path = path.resolve()
    replacement = path.with_name(f".{path.name}.new")
    try:
        with replacement.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as kept:
            for number, text in numbered_lines(path):
                if (custom_id := _succeeded(path, number, text)) is not None:
                    finished.add(custom_id)
                    kept.write(f"{text}\n")
            kept.flush()
            os.fsync(kept.fileno())
        shutil.copymode(path, replacement)
        replacement.replace(path)
    finally:
        replacement.unlink(missing_ok=True)
    return finished


def _succeeded(path: Path, number: int, text: str) -> Any:
    try:
        row = json.loads(text)
        custom_id, response = row["custom_id"], row["response"]
        return custom_id if not row.get("error") and response and response["status_code"] == 200 else None
    except (ValueError, KeyError, TypeError):
        if _ROW_START.startswith(text.rstrip("\0")[: len(_ROW_START)]):  # A power cut can leave zeros.
            return None
        raise BatchError(f"{path} exists, and its line {number} is not a batch's result. Name another file") from None


def _row(line: Line, response: JsonObject | None, error: JsonObject | None) -> JsonObject:
    return {"id": new_id("batch_req_"), "custom_id": line.custom_id, "response": response, "error": error}


def _error(line: Line, code: str, message: str) -> JsonObject:
    return {"code": code, "message": f"Line {line.number}: {message}", "line": line.number}
