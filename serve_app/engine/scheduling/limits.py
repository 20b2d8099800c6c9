"""The size of a pass. It shrinks when a pass runs out of memory, and grows back while passes succeed."""

from serve_app.engine.options import PASS_CANVASES
from serve_app.engine.scheduling.request import Request

_SMALLEST_CHUNK = 64
_PASSES_TO_RECOVER = 16  # If the cause is still there, trying again wastes one pass in this many.


class SchedulerLimits:
    def __init__(self, batch_size: int, prefill_chunk: int, canvas_length: int) -> None:
        self.pass_rows = PASS_CANVASES * canvas_length
        self._configured = batch_size, prefill_chunk
        self.reset()

    def reset(self) -> None:
        self.batch_size, self.prefill_chunk = self._configured
        self._successes = 0

    def is_chunked(self, request: Request) -> bool:
        """Whether its tokens share `prefill_chunk`. A finished block is encoded whole."""
        return request.prefilling or request.unencoded > self.prefill_chunk

    def succeeded(self) -> None:
        self._successes += 1
        if self._successes % _PASSES_TO_RECOVER == 0:
            self.batch_size = min(self.batch_size + 1, self._configured[0])
            self.prefill_chunk = min(2 * self.prefill_chunk, self._configured[1])

    def shrink(self, requests: int, prefill_rows: int, other_rows: int) -> bool:
        """Cut whichever part of the failed pass was larger. Returns False if there is nothing left to cut."""
        self._successes = 0
        chunk = min(self.prefill_chunk, prefill_rows)
        if chunk > _SMALLEST_CHUNK and (prefill_rows > other_rows or requests == 1):
            self.prefill_chunk = max(chunk // 2, _SMALLEST_CHUNK)
        elif requests > 1:
            self.batch_size = requests - 1
        else:
            return False
        return True
