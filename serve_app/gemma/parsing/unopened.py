"""Notice a call that lacks its opening token, and tell it from prose that only mentions one."""

import re
from collections import Counter

from serve_app.gemma.parsing.readings import QUOTE

_MAYBE_AN_OPENING = re.compile("c(?=all:|al?l?$|$)")  # `call:`, or a beginning of it that ends the text


class OpeningFinder:
    """Holds back text that may be the beginning of a call without its opening token."""

    def __init__(self, names: list[str]) -> None:
        self._openings = tuple(f"call:{name}{{" for name in names)
        self._held = ""

    def feed(self, text: str) -> tuple[str, str]:
        """Returns what is surely text, and then a call's beginning if one has come."""
        if not self._openings:
            return text, ""
        text = self._held + text
        self._held = ""
        for found in _MAYBE_AN_OPENING.finditer(text):
            before = text[: found.start()]
            rest = text[found.start() :]
            if rest.startswith(self._openings):
                return before, rest
            if any(opening.startswith(rest) for opening in self._openings):
                self._held = rest
                return before, ""
        return text, ""

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


class Mention:
    """Follows text that may only mention a call, to see when its braces have closed and prose has gone on."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._after: str | None = None  # the text since the closing brace

    @property
    def is_over(self) -> bool:
        return self._after is not None and not self._seen[QUOTE] and "\n" in self._after.strip()

    def add(self, text: str) -> None:
        body, brace, after = text.rpartition("}")
        seen = self._seen
        seen.update(body + brace)
        if brace:
            is_closed = 0 < seen["{"] <= seen["}"] and seen['"'] % 2 == 0
            self._after = "" if is_closed else None
        seen.update(after)
        if self._after is not None:
            self._after += after
