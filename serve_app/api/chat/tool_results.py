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
        return [
            each if isinstance(each, str) or _is_text_part(each) or _is_attachment(each) else _as_json(each)
            for each in content
        ]
    objects = [each for each in content if not isinstance(each, str)]
    is_list_of_strings = bool(content) and not objects
    return content if all(map(_is_text_part, objects)) and not is_list_of_strings else _as_json(content)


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
