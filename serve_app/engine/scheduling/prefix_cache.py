"""Prefixes that later requests may share, least recently used out. An entry is a list of pages, never a copy.

Sliding layers forget, so a request cannot go on from just any prefix of another. An entry therefore stands at a branch
point, and keeps the full layers' pages up to there and the sliding layers' pages of the window that ends there.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from serve_app.engine.scheduling.page_pool import PagePool
from serve_app.engine.scheduling.page_table import PageTable
from serve_app.engine.scheduling.request import PrefixKey, Request


@dataclass(frozen=True)
class Prefix:
    length: int
    tables: list[PageTable]

    @property
    def pages(self) -> Iterator[int]:
        return (page for table in self.tables for page in table.pages)


class PrefixCache:
    def __init__(self, pool: PagePool, max_pages: int) -> None:
        self.max_pages = max_pages  # that no running request holds
        self._pool = pool
        self._prefixes: OrderedDict[PrefixKey, Prefix] = OrderedDict()
        self._lengths: Counter[int] = Counter()

    def __contains__(self, key: PrefixKey) -> bool:
        return key in self._prefixes

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._prefixes.values())

    def longest(self, request: Request, max_length: int) -> Prefix | None:
        lengths = [length for length in self._lengths if length <= max_length]
        keys = [key for key in request.prefix_keys(lengths) if key in self]
        for key in keys[:1] + keys[-1:]:  # The first is the system turn, which other conversations need too.
            self._prefixes.move_to_end(key)
        return self._prefixes[keys[-1]] if keys else None

    def add(self, key: PrefixKey, request: Request) -> None:
        prefix = Prefix(key[0], [table.prefix(key[0]) for table in request.tables])
        if key not in self and sum(len(table.pages) for table in prefix.tables) <= self.max_pages:
            self._prefixes[key] = prefix
            self._lengths[prefix.length] += 1
            self._pool.cache(prefix.pages)

    def shrink_to(self, pages: int) -> None:
        """A prefix whose pages are all in use is spared, since evicting it would free nothing."""
        while self._pool.cached_only > pages:
            in_use = self._pool.is_in_use
            self.discard(next(key for key, each in self._prefixes.items() if not all(map(in_use, each.pages))))

    def discard(self, key: PrefixKey) -> None:
        if prefix := self._prefixes.pop(key, None):
            self._pool.uncache(prefix.pages)
            self._lengths[prefix.length] -= 1
            if not self._lengths[prefix.length]:
                del self._lengths[prefix.length]
