"""From a request's positions to its pages, in one kind of layer."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class CacheGroup:
    """The layers that share pages: all the sliding ones, or all the full ones."""

    page_size: int  # in tokens
    window: int | None = None

    def first_page(self, position: int) -> int:
        """The first that a token at `position` can see."""
        if not self.window:
            return 0
        return max(position - self.window + 1, 0) // self.page_size

    def end_page(self, length: int) -> int:
        return -(-length // self.page_size)

    def pages_at_peak(self, length: int, widest_span: int) -> int:
        """The fewest pages with which a request can get to `length`, however its spans fall on their edges."""
        pages = self.end_page(length)
        if not self.window:
            return pages
        return min(pages, self.end_page(self.window - 1 + widest_span) + 1)


@dataclass
class PageTable:
    """Position p is in `pages[p // page_size - first]`. The pages before `first` have left the window."""

    group: CacheGroup
    first: int = 0
    pages: MutableSequence[int] = field(default_factory=lambda: array("i"))  # which numpy copies at once

    def missing(self, length: int) -> int:
        return max(self.group.end_page(length) - self.first - len(self.pages), 0)

    def page_at(self, position: int) -> int:
        return self.pages[position // self.group.page_size - self.first]

    def prefix(self, length: int) -> "PageTable":
        """The pages that are needed to go on from `length` tokens."""
        first = self.group.first_page(length)
        end = self.group.end_page(length)
        assert self.first <= first and not self.missing(length)
        return PageTable(self.group, first, self.pages[first - self.first : end - self.first])

    def slide_to(self, position: int) -> MutableSequence[int]:
        """Returns the pages that no token from `position` on can see."""
        count = self.group.first_page(position) - self.first
        left = self.pages[:count]
        del self.pages[:count]
        self.first += count
        return left
