"""Hold a job's updates for a reader that may be slow."""

import asyncio
from collections import deque

from serve_app.jobs import Block, CanvasDraft, Update

_KEPT_DRAFTS = 4


class Mailbox:
    """Every block is kept until it is read, since a job has only so many. Only the latest few drafts are kept.

    Causal blocks that wait together are joined.
    """

    def __init__(self) -> None:
        self._items: deque[Update | Exception] = deque()
        self._drafts: deque[CanvasDraft] = deque()
        self._filled = asyncio.Event()

    def put(self, item: Update | Exception) -> None:
        last = self._items[-1] if self._items else None
        if isinstance(item, Block) and item.causal and isinstance(last, Block):
            self._items[-1] = last.joined(item)
            return
        self._items.append(item)
        if isinstance(item, CanvasDraft):
            self._drafts.append(item)
            if len(self._drafts) > _KEPT_DRAFTS:
                self._items.remove(self._drafts.popleft())
        self._filled.set()

    async def get(self) -> Update:
        """Raises an exception that was put."""
        while not self._items:
            self._filled.clear()
            await self._filled.wait()
        item = self._items.popleft()
        if isinstance(item, Exception):
            raise item
        if isinstance(item, CanvasDraft):
            self._drafts.popleft()
        return item
