"""Read what a client sends inline."""

import binascii
from urllib.parse import unquote, unquote_to_bytes

from serve_app.errors import InvalidRequest

_URL_SAFE = str.maketrans("-_", "+/", " \r\n\t=")


def media_type(url: str) -> str:
    return url[:200].partition(",")[0].removeprefix("data:").partition(";")[0].strip().lower()


def content(url: str, subject: str) -> bytes:
    header, _, encoded = url.partition(",")
    if "base64" not in header.lower() and not media_type(url).startswith("image/") and media_type(url):
        return unquote_to_bytes(encoded)
    encoded = (unquote(encoded) if "%" in encoded else encoded).translate(_URL_SAFE)
    try:
        return binascii.a2b_base64(encoded + "=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError:
        raise InvalidRequest(f"{subject}'s data is not valid base64.") from None
