"""JSON can carry half of a surrogate pair, as from a client that cut a string short. UTF-8 cannot."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    if text.isascii():
        return text
    return _SURROGATE.sub("\ufffd", text)
