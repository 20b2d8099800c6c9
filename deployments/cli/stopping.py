"""How `easel serve` stops. Deleting the application at once would answer 404 and strand the queued requests."""

import logging
import time
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

logger = logging.getLogger(__name__)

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
    """Serve waits for up to a minute. Another signal ends the wait, and the deletion goes on."""
    try:
        with suppress(KeyboardInterrupt):
            serve.delete(application)
    except Exception as error:  # It must not hide the error that made the command stop.
        logger.warning(
            "Ray did not confirm that %s is deleted (%s). See `serve status`.", application, type(error).__name__
        )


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
