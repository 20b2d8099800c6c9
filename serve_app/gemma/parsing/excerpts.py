"""Ask about a part of a call's text without copying or scanning it.

A long string may end in thousands of places. Reading up to each of them would take quadratic time.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

_BRACKETS = ((r"\(", r"\)"), (r"\[", r"\]"), (r"\{", r"\}"))


class IndexedText:
    """Each pattern is searched for once, in the whole text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._matches: dict[str, tuple[list[int], list[int]]] = {}

    def count(self, pattern: str, start: int = 0, end: int | None = None) -> int:
        starts, ends = self._starts_and_ends(pattern)
        stop = len(ends) if end is None else bisect_right(ends, end)
        return max(stop - bisect_left(starts, start), 0)

    def find(self, pattern: str, start: int) -> int:
        """Gives the text's length if there is no further match."""
        starts, _ = self._starts_and_ends(pattern)
        index = bisect_left(starts, start)
        if index == len(starts):
            return len(self.text)
        return starts[index]

    def _starts_and_ends(self, pattern: str) -> tuple[list[int], list[int]]:
        if pattern not in self._matches:
            spans = [found.span() for found in re.finditer(pattern, self.text)]
            starts = [start for start, _ in spans]
            ends = [end for _, end in spans]
            self._matches[pattern] = starts, ends
        return self._matches[pattern]


@dataclass(frozen=True, slots=True)
class Excerpt:
    source: IndexedText
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def is_balanced(self) -> bool:
        return all(self.count(opener) == self.count(closer) for opener, closer in _BRACKETS)

    def count(self, pattern: str) -> int:
        return self.source.count(pattern, self.start, self.end)

    def has(self, pattern: str) -> bool:
        return self.count(pattern) > 0

    def last(self, length: int) -> str:
        return self.source.text[max(self.start, self.end - length) : self.end]
