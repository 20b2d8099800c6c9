"""Decide who runs in the next step. Memory is reserved at admission, and no tensor is touched here."""

from collections import deque
from dataclasses import dataclass

from serve_app.engine.model.kv_cache import CacheLayout
from serve_app.engine.scheduling.prefix_cache import PrefixCache
from serve_app.engine.sequence import Sequence

_SMALLEST_CHUNK = 64


@dataclass(frozen=True)
class ScheduledRequest:
    sequence: Sequence
    encode: int  # tokens to add to its cache
    predict: bool  # whether that is all of them, so that it can take a step in the same pass


@dataclass(frozen=True)
class Limits:
    batch_size: int
    prefill_chunk: int
    cache_bytes: int  # for running requests and the prefix cache together
    prefix_bytes: int


class Scheduler:
    def __init__(self, limits: Limits, layout: CacheLayout, prefixes: PrefixCache) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.limits = limits
        self._layout, self._prefixes = layout, prefixes
        self._batch_size, self._chunk = limits.batch_size, limits.prefill_chunk
        self._suspects: list[Sequence] = []

    @property
    def reserved(self) -> int:
        return sum(self._layout.request_bytes(sequence.capacity) for sequence in self.running)

    @property
    def prefix_room(self) -> int:
        return min(self.limits.prefix_bytes, self.limits.cache_bytes - self.reserved)

    def schedule(self) -> list[ScheduledRequest]:
        self._admit()
        active = self._suspects[:1] or self.running
        # A long prompt gives way to streams that are running, and to shorter prompts.
        room = self._chunk if all(sequence.prefilling for sequence in active) else self._chunk // 2
        work = []
        for sequence in sorted(active, key=lambda sequence: sequence.unencoded):
            count = sequence.unencoded
            if sequence.prefilling or count > self._chunk:
                count = _whole_images(sequence, min(count, max(room, 0)))
                room -= count
            if count or not sequence.unencoded:
                work.append(ScheduledRequest(sequence, count, predict=count == sequence.unencoded))
        self._suspects = [each for each in self._suspects if each is not work[0].sequence or not work[0].predict]
        return work

    def remove(self, sequence: Sequence) -> None:
        for group in (self.waiting, self.running, self._suspects):
            if sequence in group:
                group.remove(sequence)
        sequence.release()
        if not self.running:  # What ran out of memory has gone.
            self._batch_size, self._chunk = self.limits.batch_size, self.limits.prefill_chunk

    def rewind(self, work: list[ScheduledRequest]) -> None:
        """After a failed pass: it may have slid some layers' windows and not others."""
        for item in work:
            if item.encode or item.sequence.cache is None:
                item.sequence.start_from(self._prefixes.longest(item.sequence.job))

    def isolate(self, work: list[ScheduledRequest]) -> None:
        """Give each a step alone, to find the one that fails."""
        self._suspects = [item.sequence for item in work]

    def relieve(self, work: list[ScheduledRequest]) -> bool:
        """Make the next step need less memory, if there is still a way."""
        if self._prefixes.size:
            self._prefixes.shrink_to(0)
        elif len(self.running) > 1:
            newest = self.running[-1]
            self.remove(newest)
            self.waiting.appendleft(newest)
            self._batch_size = len(self.running)
        elif self._chunk > _SMALLEST_CHUNK and work[0].encode > _SMALLEST_CHUNK:
            self._chunk = max(min(self._chunk, work[0].encode) // 2, _SMALLEST_CHUNK)
        else:
            return False
        return True

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            needed = self._layout.request_bytes(sequence.capacity)
            if len(self.running) >= self._batch_size or self.reserved + needed > self.limits.cache_bytes:
                break  # Nobody overtakes, or a large request might wait for ever.
            if not self._about_to_be_cached(sequence):
                self.waiting.remove(sequence)
                self.running.append(sequence)
                sequence.start_from(self._prefixes.longest(sequence.job))
                self._prefixes.shrink_to(self.prefix_room)

    def _about_to_be_cached(self, sequence: Sequence) -> bool:
        """Whether another request is reading a prefix of this one, and will leave it in the cache."""
        wanted = {key for key in sequence.branch_keys if key not in self._prefixes}
        coming = (key for other in self.running for key in other.branch_keys if key[0] > other.encoded)
        return self.limits.prefix_bytes > 0 and any(key in wanted for key in coming)


def _whole_images(sequence: Sequence, count: int) -> int:
    """An image's tokens see each other, so a chunk takes all of them or none."""
    end = sequence.encoded + count
    end = next((placed.end for placed in sequence.job.images if placed.start < end < placed.end), end)
    return end - sequence.encoded
