"""Tidy the text that clients send."""

import re

BYTE_ORDER_MARK = "\ufeff"
_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, as from a client that cut a string short. UTF-8 cannot."""
    if text.isascii():
        return text
    return _SURROGATE.sub("\ufffd", text)


def plain_text(text: str) -> str:
    """A file's text without the byte order mark and the line endings of Windows."""
    return text.removeprefix(BYTE_ORDER_MARK).replace("\r\n", "\n")
