"""Decide who runs in the next step. Memory is reserved at admission, and no tensor is touched here."""

from collections import deque
from dataclasses import dataclass

from serve_app.engine.model.kv_cache import CacheLayout
from serve_app.engine.scheduling.prefix_cache import PrefixCache
from serve_app.engine.scheduling.request import Request

_SMALLEST_CHUNK = 64


@dataclass(frozen=True)
class ScheduledRequest:
    request: Request
    encode: int  # tokens to add to its cache
    predict: bool  # whether that is all of them, so that it can take a step in the same pass


@dataclass(frozen=True)
class SchedulerOutput:
    requests: list[ScheduledRequest]
    prefix_room: int  # bytes that new snapshots may take


@dataclass(frozen=True)
class Limits:
    batch_size: int
    prefill_chunk: int
    cache_bytes: int  # for running requests and the prefix cache together
    prefix_bytes: int


class Scheduler:
    def __init__(self, limits: Limits, layout: CacheLayout, prefixes: PrefixCache) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.limits = limits
        self._layout, self._prefixes = layout, prefixes
        self._batch_size, self._chunk = limits.batch_size, limits.prefill_chunk
        self._suspects: list[Request] = []

    @property
    def reserved(self) -> int:
        return sum(self._layout.request_bytes(request.capacity) for request in self.running)

    @property
    def prefix_room(self) -> int:
        return min(self.limits.prefix_bytes, self.limits.cache_bytes - self.reserved)

    def schedule(self) -> SchedulerOutput:
        self._admit()
        active = self._suspects[:1] or self.running
        # A long prompt gives way to streams that are running, and to shorter prompts.
        room = self._chunk if all(request.prefilling for request in active) else self._chunk // 2
        work = []
        for request in sorted(active, key=lambda request: request.unencoded):
            count = request.unencoded
            if request.prefilling or count > self._chunk:
                count = _whole_images(request, min(count, max(room, 0)))
                room -= count
            if count or not request.unencoded:
                work.append(ScheduledRequest(request, count, predict=count == request.unencoded))
        self._suspects = [each for each in self._suspects if each is not work[0].request or not work[0].predict]
        return SchedulerOutput(work, self.prefix_room)

    def remove(self, request: Request) -> None:
        for group in (self.waiting, self.running, self._suspects):
            if request in group:
                group.remove(request)
        request.release()
        if not self.running:  # What ran out of memory has gone.
            self._batch_size, self._chunk = self.limits.batch_size, self.limits.prefill_chunk

    def rewind(self, work: list[ScheduledRequest]) -> None:
        """After a failed pass: it may have slid some layers' windows and not others."""
        for item in work:
            if item.encode or item.request.cache is None:
                item.request.start_from(self._prefixes.longest(item.request.job))

    def isolate(self, work: list[ScheduledRequest]) -> None:
        """Give each a step alone, to find the one that fails."""
        self._suspects = [item.request for item in work]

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
        for request in list(self.waiting):
            needed = self._layout.request_bytes(request.capacity)
            if len(self.running) >= self._batch_size or self.reserved + needed > self.limits.cache_bytes:
                break  # Nobody overtakes, or a large request might wait for ever.
            if not self._about_to_be_cached(request):
                self.waiting.remove(request)
                self.running.append(request)
                request.start_from(self._prefixes.longest(request.job))
                self._prefixes.shrink_to(self.prefix_room)

    def _about_to_be_cached(self, request: Request) -> bool:
        """Whether another request is reading a prefix of this one, and will leave it in the cache."""
        wanted = {key for key in request.branch_keys if key not in self._prefixes}
        coming = (key for other in self.running for key in other.branch_keys if key[0] > other.encoded)
        return self.limits.prefix_bytes > 0 and any(key in wanted for key in coming)


def _whole_images(request: Request, count: int) -> int:
    """An image's tokens see each other, so a chunk takes all of them or none."""
    end = request.encoded + count
    end = next((placed.end for placed in request.job.images if placed.start < end < placed.end), end)
    return end - request.encoded
