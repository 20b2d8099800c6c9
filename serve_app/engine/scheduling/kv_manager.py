"""Give requests their pages as they grow, and take them back."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from serve_app.engine.scheduling.page_pool import PagePool
from serve_app.engine.scheduling.page_table import CacheGroup, PageTable
from serve_app.engine.scheduling.prefix_cache import PrefixCache
from serve_app.engine.scheduling.request import Request

_LONGEST = 2**30


class KVManager:
    def __init__(self, groups: Sequence[CacheGroup], pages: int, prefix_pages: int) -> None:
        self.groups = groups
        self.pool = PagePool(pages)
        self.prefixes = PrefixCache(self.pool, prefix_pages)

    def capacity(self, lookahead: int, widest_image: int = 0) -> int:
        """The most tokens, prompt and reply together, of a request that has the pool to itself."""
        return bisect_right(
            range(1, _LONGEST),
            self.pool.size,
            key=lambda tokens: pages_for(self.groups, tokens, lookahead, widest_image),
        )

    def attach(self, request: Request) -> None:
        """Start it from the longest prefix in the cache."""
        if request.wanted_row is not None:
            usable = request.wanted_row
        elif request.lookahead:
            usable = len(request.tokens)
        else:  # Without a canvas it predicts from its last token's row, so the pass must include that token.
            usable = len(request.tokens) - 1
        prefix = self.prefixes.longest(request, usable)
        request.prefill_end = len(request.tokens)
        if prefix is None:
            request.tables = [PageTable(group) for group in self.groups]
            return
        self.pool.share(prefix.pages)
        request.encoded = prefix.length
        request.tables = [replace(table, pages=table.pages[:]) for table in prefix.tables]
        for index, table in enumerate(request.tables):
            if prefix.length % table.group.page_size:  # It will write the rest of this page, so it needs its own.
                request.borrowed[index] = table.pages.pop()

    def pages_to_predict(self, request: Request) -> int:
        """How many more it needs before it can take its next step."""
        length = len(request.tokens)
        needed = 0
        for table in request.tables:
            first = max(table.group.first_page(length), table.first + len(table.pages))
            needed += max(table.group.end_page(length + request.lookahead) - first, 0)
        return needed

    def reach(self, request: Request, length: int) -> int:
        """How near to `length` positions it could grow now."""
        if self._missing(request, length) <= self.pool.available:
            return length
        return bisect_right(range(1, length), self.pool.available, key=lambda each: self._missing(request, each))

    def grow(self, request: Request, length: int) -> bool:
        """Give it pages for `length` positions, evicting prefixes if need be. Takes none unless there are enough."""
        missing = self._missing(request, length)
        if not missing:
            return True
        spare = self.pool.available - missing
        if spare < 0:
            return False
        self.prefixes.shrink_to(spare)
        for table in request.tables:
            table.pages.extend(self.pool.allocate(table.missing(length)))
        return True

    def copies(self, request: Request) -> list[tuple[int, int]]:
        """Sources and targets, to be copied before its pass."""
        return [(page, request.tables[index].page_at(request.encoded)) for index, page in request.borrowed.items()]

    def advance(self, request: Request, count: int) -> None:
        """A pass has encoded `count` more of its tokens."""
        start = request.encoded
        request.encoded = request.encoded + count
        for key in request.branch_keys:
            if start < key[0] <= request.encoded:
                self.prefixes.add(key, request)
                if key == request.branch_keys[-1]:
                    self.prefixes.supersede(request)
        left = [page for table in request.tables for page in table.slide_to(request.encoded)]
        self._release(request, left)
        self.forget_progress(request)

    def detach(self, request: Request, keep_progress: bool = False) -> None:
        """With `keep_progress` its pages stay in the prefix cache, where it may find them when it runs again."""
        if keep_progress and not request.borrowed:
            for key in request.prefix_keys([request.encoded]):
                if key in self.prefixes:
                    continue
                self.forget_progress(request)
                self.prefixes.add(key, request)
                if key not in request.branch_keys:
                    request.progress_key = key
        self._release(request, [page for table in request.tables for page in table.pages])
        request.tables = []
        request.encoded = 0
        request.checked = 0

    def forget_progress(self, request: Request) -> None:
        """It is of no use to anyone else, and would push out prefixes that are."""
        if request.progress_key:
            self.prefixes.discard(request.progress_key)
        request.progress_key = None

    def available_without(self, requests: Sequence[Request]) -> int:
        pages = [page for request in requests for table in request.tables for page in table.pages]
        borrowed = [page for request in requests for page in request.borrowed.values()]
        return self.pool.available + self.pool.freed_by(pages + borrowed)

    def _release(self, request: Request, pages: list[int]) -> None:
        self.pool.release([*pages, *request.borrowed.values()])
        request.borrowed = {}
        self.prefixes.shrink_to(self.prefixes.max_pages)

    def _missing(self, request: Request, length: int) -> int:
        return sum(table.missing(length) for table in request.tables)


def pages_for(groups: Sequence[CacheGroup], tokens: int, lookahead: int, widest_image: int = 0) -> int:
    """The pool in which a request can get to `tokens`. Each group has one more for a page that is being copied."""
    return sum(group.pages_at_peak(tokens + lookahead, max(lookahead, widest_image)) + 1 for group in groups)
