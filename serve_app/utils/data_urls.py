"""Read what a client sends inline."""

import binascii
from urllib.parse import unquote, unquote_to_bytes

from serve_app.errors import InvalidRequest

_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", " \r\n\t=")  # It also drops white space and padding.
_MAX_HEADER_LENGTH = 200


def media_type(url: str) -> str:
    header = url[:_MAX_HEADER_LENGTH].partition(",")[0]
    kind = header.removeprefix("data:").partition(";")[0]
    return kind.strip().lower()


def content(url: str, subject: str) -> bytes:
    """An image, or data of no type, is read as base64 even if its URL does not say so."""
    header, _, encoded = url.partition(",")
    kind = media_type(url)
    is_base64 = "base64" in header.lower() or kind.startswith("image/") or not kind
    if not is_base64:
        return unquote_to_bytes(encoded)
    encoded = unquote(encoded).translate(_TO_STANDARD_BASE64)
    padding = "=" * (-len(encoded) % 4)
    try:
        return binascii.a2b_base64(encoded + padding, strict_mode=True)
    except ValueError:
        raise InvalidRequest(f"{subject}'s data is not valid base64.") from None
