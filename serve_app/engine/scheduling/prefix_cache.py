"""Snapshots of prompts' beginnings, least recently used out. It counts their bytes and never looks inside them."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from serve_app.blocks import Job
from serve_app.engine.model.kv_cache import CacheLayout, Segment, Snapshot

Key = tuple[int, bytes]  # a prefix's length and digest


def prefix_keys(job: Job, lengths: Iterable[int]) -> Iterator[Key]:
    """In rising order, for the lengths that the job's tokens reach, in one pass over them."""
    digest = hashlib.sha256(hashlib.sha256(job.cache_salt.encode()).digest())
    tokens, done = memoryview(array("i", job.tokens)), 0
    for length in sorted(length for length in lengths if length <= len(job.tokens)):
        digest.update(tokens[done:length])
        done = length
        # Images all have the same placeholder token, so their content counts too.
        images = b"".join(placed.image.digest for placed in job.images if placed.start < length)
        yield length, hashlib.sha256(digest.digest() + images).digest()


class PrefixCache:
    def __init__(self, layout: CacheLayout) -> None:
        self.size = 0
        self._layout = layout
        self._snapshots: OrderedDict[Key, Snapshot] = OrderedDict()
        self._users: Counter[Segment] = Counter()

    def __contains__(self, key: Key) -> bool:
        return key in self._snapshots

    def longest(self, job: Job) -> Snapshot | None:
        keys = [key for key in prefix_keys(job, {length for length, _ in self._snapshots}) if key in self]
        # The first is the system turn, which other conversations need too.
        for key in keys[:1] + keys[-1:]:
            self._snapshots.move_to_end(key)
        return self._snapshots[keys[-1]] if keys else None

    def add(self, key: Key, snapshot: Snapshot) -> None:
        if key not in self:
            self._snapshots[key] = snapshot
            self.size += sum(size for segment, size in self._sizes(snapshot) if not self._users[segment])
            self._users.update([snapshot.window, *snapshot.history])

    def shrink_to(self, size: int) -> None:
        while self.size > size and self._snapshots:
            for segment, freed in self._sizes(self._snapshots.popitem(last=False)[1]):
                self._users[segment] -= 1
                if not self._users[segment]:
                    del self._users[segment]
                    self.size -= freed

    def _sizes(self, snapshot: Snapshot) -> Iterator[tuple[Segment, int]]:
        yield snapshot.window, self._layout.window_bytes(snapshot.length)
        ends = [*(segment.start for segment in snapshot.history[1:]), snapshot.length]
        for segment, end in zip(snapshot.history, ends, strict=True):
            yield segment, self._layout.history_bytes(end - segment.start)
