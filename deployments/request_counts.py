"""The RequestCounts deployment: each ingress replica tells it how many requests each key has open there."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from serve_app.api.auth.request_limits import REPORT_EVERY_S

logger = logging.getLogger(__name__)

_FORGET_AFTER_S = 5 * REPORT_EVERY_S
_TIMEOUT_S = 2
_PAUSE_S = 5  # after a failure, so that not every request waits for a deployment that is down


class _Report(NamedTuple):
    number: int
    heard_at: float
    counts: Mapping[str, int]


class RequestCounts:
    """It keeps nothing that the next reports would not bring back, so it may restart at any time."""

    def __init__(self) -> None:
        self._reports: dict[str, _Report] = {}

    async def exchange(self, ingress: str, number: int, counts: Mapping[str, int]) -> dict[str, int]:
        now = time.monotonic()
        self._reports = {name: each for name, each in self._reports.items() if now - each.heard_at < _FORGET_AFTER_S}
        latest = self._reports.get(ingress)
        if latest is None or latest.number < number:  # Calls can overtake each other.
            self._reports[ingress] = _Report(number, now, counts)
        others = (Counter(report.counts) for name, report in self._reports.items() if name != ingress)
        return dict(sum(others, Counter[str]()))


class RemoteCounts:
    def __init__(self, handle: Any, ingress: str) -> None:
        self._handle = handle.options(method_name="exchange")  # This also starts its router.
        self._ingress = ingress
        self._numbers = itertools.count()
        self._paused_until = 0.0

    async def exchange(self, own: dict[str, int]) -> Mapping[str, int]:
        """While the deployment is down, each ingress replica holds a key to its limit by itself."""
        if time.monotonic() < self._paused_until:
            return {}
        response = self._handle.remote(self._ingress, next(self._numbers), own)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await response
        except (RayError, RayServeException, TimeoutError) as error:
            with suppress(RayServeException, RayError):
                response.cancel()
            logger.warning("Only this ingress's requests count towards max_requests (%s).", type(error).__name__)
            self._paused_until = time.monotonic() + _PAUSE_S
            return {}
