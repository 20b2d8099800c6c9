"""Prefixes that later requests may share. An entry is a list of pages, never a copy.

Sliding layers forget, so a request cannot go on from just any prefix of another. An entry therefore stands at a branch
point, and keeps the full layers' pages up to there and the sliding layers' pages of the window that ends there.

Entries that their conversation has moved past are evicted first, and then the least recently used.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from serve_app.engine.scheduling.page_pool import PagePool
from serve_app.engine.scheduling.page_table import PageTable
from serve_app.engine.scheduling.request import PrefixKey, Request


@dataclass(frozen=True)
class Prefix:
    length: int
    tables: list[PageTable]
    parent: PrefixKey | None  # the branch point before it, in the request that left it
    is_shared: bool = False  # A request went on from it after it was superseded, so others may.

    @property
    def pages(self) -> Iterator[int]:
        return (page for table in self.tables for page in table.pages)


class PrefixCache:
    def __init__(self, pool: PagePool, max_pages: int) -> None:
        self.max_pages = max_pages  # that no running request holds
        self._pool = pool
        # Each is in the order of eviction.
        self._superseded: dict[PrefixKey, Prefix] = {}
        self._current: dict[PrefixKey, Prefix] = {}
        self._lengths: Counter[int] = Counter()

    def __contains__(self, key: PrefixKey) -> bool:
        return key in self._current or key in self._superseded

    def __iter__(self) -> Iterator[Prefix]:
        return chain(self._superseded.values(), self._current.values())

    def longest(self, request: Request, max_length: int) -> Prefix | None:
        keys = self._keys_along(request, max_length)
        if not keys:
            return None
        if prefix := self._superseded.get(keys[-1]):
            self._superseded[keys[-1]] = replace(prefix, is_shared=True)
        # The first is the system turn, which others need too. Its next turn will need its own branch points.
        for key in keys:
            if key in (keys[0], *request.branch_keys, keys[-1]):
                self._current[key] = self._take(key)
        return self._current[keys[-1]]

    def add(self, key: PrefixKey, request: Request) -> None:
        length, _ = key
        tables = [table.prefix(length) for table in request.tables]
        if key in self or sum(len(table.pages) for table in tables) > self.max_pages:
            return
        parent = max((each for each in request.branch_keys if each[0] < length), default=None)
        prefix = self._current[key] = Prefix(length, tables, parent)
        self._lengths[length] += 1
        self._pool.cache(prefix.pages)

    def supersede(self, request: Request) -> None:
        """Its branch points are cached now, and take the place of those that its conversation had before."""
        last_key = request.branch_keys[-1]
        last_length, _ = last_key
        if last_key not in self or len(request.branch_keys) == 1:  # A raw prompt is no conversation.
            return
        path = self._keys_along(request, last_length)
        for key in path:
            if key in request.branch_keys or key in self._superseded or self._current[key].is_shared:
                continue
            children = [child for child, prefix in self._current.items() if prefix.parent == key]
            elsewhere = [child for child in children if child not in path]
            if elsewhere and len(children) > 1:  # Several conversations go on from here.
                continue
            # A lone child elsewhere is the last tool loop, whose thoughts the new user turn has removed.
            for each in (key, *(child for child in elsewhere if not self._current[child].is_shared)):
                self._superseded[each] = self._take(each)

    def shrink_to(self, pages: int) -> None:
        """A prefix whose pages are all in use is spared, since evicting it would free nothing."""
        in_use = self._pool.is_in_use
        while self._pool.cached_only > pages:
            entries = chain(self._superseded.items(), self._current.items())
            self.discard(next(key for key, prefix in entries if not all(map(in_use, prefix.pages))))

    def discard(self, key: PrefixKey) -> None:
        if key not in self:
            return
        prefix = self._take(key)
        self._pool.uncache(prefix.pages)
        self._lengths[prefix.length] -= 1
        if not self._lengths[prefix.length]:
            del self._lengths[prefix.length]

    def _keys_along(self, request: Request, max_length: int) -> list[PrefixKey]:
        """Of the entries that the request starts with, shortest first."""
        lengths = [length for length in self._lengths if length <= max_length]
        return [key for key in request.prefix_keys(lengths) if key in self]

    def _take(self, key: PrefixKey) -> Prefix:
        return self._superseded.pop(key, None) or self._current.pop(key)
