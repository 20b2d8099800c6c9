"""Tell a tool's result that is a list of content parts from one that is a JSON value."""

import json
from typing import Any


def result_content(content: Any) -> Any:
    """Some clients send the value as it is, and its objects may have a `type` of their own."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return _as_json(content)
    if any(map(_is_attachment, content)):
        return [_as_part(entry) for entry in content]
    if _is_text_content(content):
        return content
    return _as_json(content)


def _as_part(entry: Any) -> Any:
    if isinstance(entry, str) or _is_text_part(entry) or _is_attachment(entry):
        return entry
    return _as_json(entry)


def _is_text_content(entries: list[Any]) -> bool:
    """Bare strings may stand among text parts, but a list of nothing but strings is a JSON value."""
    objects = [entry for entry in entries if not isinstance(entry, str)]
    if entries and not objects:
        return False
    return all(map(_is_text_part, objects))


def _is_text_part(entry: Any) -> bool:
    match entry:
        case {"type": "text" | "input_text" | "output_text", "text": str()} | {"type": "refusal", "refusal": str()}:
            return True
    return False


def _is_attachment(entry: Any) -> bool:
    match entry:
        case {"type": "image_url", "image_url": str() | {"url": str()}}:
            return True
        case {"type": "file", "file": {"file_data": str()} | {"file_id": str()}}:
            return True
        case {"type": "input_audio" | "audio_url" | "video_url" as kind}:
            return kind in entry
        case {"type": "image" | "audio", "source": {"data": str()}} | {"type": "image" | "audio", "data": str()}:
            return True
    return False


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
