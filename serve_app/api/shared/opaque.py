"""Text that a client must send back without reading it: thoughts, and what a search found. It is not a secret."""

import base64

_VERSION_1 = "easel1:"


def pack(text: str) -> str:
    return _VERSION_1 + base64.b64encode(text.encode()).decode()


def unpack(packed: str) -> str:
    """Returns an empty string for what another server packed."""
    if not packed.startswith(_VERSION_1):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_VERSION_1)).decode()
    except ValueError:
        return ""
