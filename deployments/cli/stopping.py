"""How `easel serve` stops. Deleting the application at once would answer 404 and strand the queued requests."""

import time
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments import ray_internals

_GRACE_S = 10
_POLL_S = 0.2


def drain(ingress: Any, seconds: float) -> None:
    """Another signal, or the time running out, ends the open replies with an error."""
    with suppress(KeyboardInterrupt):
        if _until_closed(ingress, seconds, ends_replies=False):
            return
    with suppress(KeyboardInterrupt):
        _until_closed(ingress, _GRACE_S, ends_replies=True)


def withdraw(application: str) -> None:
    with suppress(KeyboardInterrupt, Exception):
        ray_internals.start_deleting(application)
        deadline = time.monotonic() + _GRACE_S
        while application in serve.status().applications and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def _until_closed(ingress: Any, seconds: float, ends_replies: bool) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        try:
            if not sum(ingress.broadcast("drain", ends_replies).results(timeout_s=_GRACE_S)):
                return True
        except RayServeException:  # No ingress is left, and so no request.
            return True
        except (RayError, TimeoutError):
            pass
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
