"""Run a request's slow work off the event loop.

Large requests have a pool of their own. There they wait only for each other, and never hold more than a few threads
or their memory.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import ParamSpec, TypeVar

from serve_app.errors import Overloaded

P = ParamSpec("P")
T = TypeVar("T")
LARGE_BYTES = 2**18
MOST_WAITING_BYTES = 2**28  # of one owner's requests
_MOST_THREADS = 4
_HALF_OF_THE_CORES = (os.cpu_count() or 1) // 2
_THREADS = min(max(_HALF_OF_THE_CORES, 1), _MOST_THREADS)  # for one owner


@dataclass
class _Share:
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_THREADS))
    waiting_bytes: int = 0


class LargeRequestPool:
    """An owner queues only so much work, so that owners take turns, and it always leaves a thread for the others."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS + 1, thread_name_prefix="large-request")
        self._shares: dict[str, _Share] = {}

    @contextmanager
    def serving(self, owner: str) -> Iterator[None]:
        """Wraps one request, so that `weigh` and `run` know whose work they are given."""
        token = _request.set(_Request(self, owner))
        try:
            yield
        finally:
            _request.reset(token)

    async def run(self, request: "_Request", work: Callable[[], T]) -> T:
        share = self._shares.setdefault(request.owner, _Share())
        size = request.size
        if not request.is_admitted and share.waiting_bytes >= MOST_WAITING_BYTES:
            raise Overloaded("Too many large requests are waiting to be read. Try again shortly.")
        request.is_admitted = True
        share.waiting_bytes += size
        try:
            async with share.turns:
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            share.waiting_bytes -= size


@dataclass
class _Request:
    pool: LargeRequestPool
    owner: str
    size: int = 0
    is_admitted: bool = False


_request: ContextVar[_Request | None] = ContextVar("request", default=None)


def weigh(size: int) -> None:
    """Adds `size` bytes to the current request's size, which decides the pool that its work runs in."""
    if request := _request.get():
        request.size += size


async def run(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    request = _request.get()
    work = partial(function, *args, **kwargs)
    if request and request.size >= LARGE_BYTES:
        return await request.pool.run(request, work)
    return await asyncio.to_thread(work)
