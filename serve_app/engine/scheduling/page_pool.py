"""Which pages are free. Each of the others is held by running requests, by the prefix cache, or by both."""

from collections import Counter
from collections.abc import Iterable


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.cached_only = 0  # pages that evicting prefixes would free
        self._in_requests: Counter[int] = Counter()
        self._in_prefixes: Counter[int] = Counter()
        self._freed: list[int] = []  # These are reused first, so a CPU touches no more memory than it must.
        self._never_used = 0

    @property
    def in_use(self) -> int:
        return len(self._in_requests)

    @property
    def available(self) -> int:
        """What a request could get, if every cached prefix were evicted."""
        return self.size - self.in_use

    @property
    def free(self) -> int:
        return self.available - self.cached_only

    def is_in_use(self, page: int) -> bool:
        return page in self._in_requests

    def freed_by(self, pages: Iterable[int]) -> int:
        """How many more would be available if these were released."""
        return sum(count == self._in_requests[page] for page, count in Counter(pages).items())

    def allocate(self, count: int) -> list[int]:
        """Pages for one request. No other will ever write to them, until they have been free again."""
        assert self.free >= count
        pages = [self._freed.pop() for _ in range(min(count, len(self._freed)))]
        first_new = self._never_used
        self._never_used = self._never_used + count - len(pages)
        pages += range(first_new, self._never_used)
        for page in pages:
            self._in_requests[page] = 1
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Let a request read pages of a cached prefix."""
        for page in pages:
            assert page in self._in_prefixes
            if page not in self._in_requests:
                self.cached_only -= 1
            self._in_requests[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if _drop(self._in_requests, page):
                if page in self._in_prefixes:
                    self.cached_only += 1
                else:
                    self._freed.append(page)

    def cache(self, pages: Iterable[int]) -> None:
        """Let a prefix keep pages of a running request."""
        for page in pages:
            assert page in self._in_requests
            self._in_prefixes[page] += 1

    def uncache(self, pages: Iterable[int]) -> None:
        for page in pages:
            if _drop(self._in_prefixes, page) and page not in self._in_requests:
                self.cached_only -= 1
                self._freed.append(page)


def _drop(holders: Counter[int], page: int) -> bool:
    """Returns whether that was the last of them."""
    count = holders.pop(page)
    if count > 1:
        holders[page] = count - 1
    return count == 1
