"""Write results in OpenAI's batch format. The file is also the record of what a crashed run has finished.

In format 2 each row also has "easel": {"format": 2, "digest": ...}, with a digest of its request and its model. A row
of format 1 lacks that, and counts as the answer to any request with its custom_id. One file may have rows of both.
"""

import json
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from serve_app.conversation import JsonObject, new_id
from serve_app.offline.batch_input import BatchError, CustomId, Line, numbered_lines

FORMAT_VERSION = 2
_ROW_START = '{"id": "batch_req_'


def refused_row(line: Line) -> JsonObject:
    return _row(line, None, _error(line, "invalid_line", f"{line.problem}."))


def answered_row(line: Line, status: int, request_id: str, body: JsonObject) -> JsonObject:
    error = None
    if status != HTTPStatus.OK:
        cause = body["error"]
        error = _error(line, cause.get("code") or cause["type"], cause["message"])
    return _row(line, {"status_code": status, "request_id": request_id, "body": body}, error)


def append_rows(path: Path, rows: list[JsonObject]) -> None:
    with path.open("a", encoding="utf-8", newline="\n") as results:
        results.writelines(f"{json.dumps(row)}\n" for row in rows)


def keep_finished(path: Path) -> dict[CustomId, str | None]:
    """Returns the digests of the rows that succeeded. Failed and half-written rows go, to be tried again."""
    finished: dict[CustomId, str | None] = {}

    def is_finished(row: JsonObject) -> bool:
        if not _has_succeeded(row):
            return False
        finished[row["custom_id"]] = row.get("easel", {}).get("digest")
        return True

    if path.exists():
        _keep_rows(path, is_finished)
    return finished


def drop_answers(path: Path, custom_ids: Collection[CustomId]) -> None:
    if custom_ids:
        _keep_rows(path, lambda row: not (_has_succeeded(row) and row["custom_id"] in custom_ids))


def _has_succeeded(row: JsonObject) -> bool:
    custom_id = row["custom_id"]
    response = row["response"]
    if custom_id is None or row.get("error") or not response:
        return False
    return response["status_code"] == HTTPStatus.OK


def _keep_rows(path: Path, is_wanted: Callable[[JsonObject], bool]) -> None:
    path = path.resolve()
    replacement = path.with_name(f".{path.name}.new")
    try:
        replacement.unlink(missing_ok=True)
        replacement.touch(mode=0o600)  # It is private until it has the file's own permissions.
        with replacement.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as kept:
            for number, text in numbered_lines(path):
                if _keeps(path, number, text, is_wanted):
                    kept.write(f"{text}\n")
            kept.flush()
            os.fsync(kept.fileno())
        _copy_permissions(path, replacement)
        replacement.replace(path)
    finally:
        replacement.unlink(missing_ok=True)


def _keeps(path: Path, number: int, text: str, is_wanted: Callable[[JsonObject], bool]) -> bool:
    try:
        row = json.loads(text)
        if row.get("easel", {}).get("format", 1) > FORMAT_VERSION:
            raise BatchError(f"{path} was written by a newer release of Easel. Upgrade, or name another file")
        return is_wanted(row)
    except (ValueError, KeyError, TypeError, AttributeError):
        if _ROW_START.startswith(text.rstrip("\0")[: len(_ROW_START)]):  # A power cut can leave zeros.
            return False
        raise BatchError(f"{path} exists, and its line {number} is not a batch's result. Name another file") from None


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # Only root may give a file away.
            os.chown(target, owner, group)
    shutil.copymode(source, target)


def _row(line: Line, response: JsonObject | None, error: JsonObject | None) -> JsonObject:
    return {
        "id": new_id("batch_req_"),
        "custom_id": line.custom_id,
        "easel": {"format": FORMAT_VERSION, "digest": line.digest},
        "response": response,
        "error": error,
    }


def _error(line: Line, code: str, message: str) -> JsonObject:
    return {"code": code, "message": f"Line {line.number}: {message}", "line": line.number}
