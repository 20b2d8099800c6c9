"""Send Easel's log lines where Ray Serve sends its own: the replica's file, and the console."""

import logging
import re

FAILURE_MARK = "Easel cannot start: "
RAY_LOGGING = {"log_level": "WARNING", "enable_access_log": False}  # The ingress logs one line a request itself.
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def use_serve_log(instead: logging.Handler | None = None) -> None:
    logging.disable(logging.NOTSET)  # serve_config.yaml turns logging off until here, as Ray would log `args`.
    handlers = logging.getLogger("ray.serve").handlers or [logging.StreamHandler()]
    if instead:
        handlers = [instead]
    for name in ("serve_app", "deployments"):
        logger = logging.getLogger(name)
        logger.handlers = list(handlers)
        logger.propagate = False
        logger.setLevel(logging.INFO)


def cause_in(failure: str) -> str:
    """The line that matters in what Ray says of a worker's failure."""
    text = _COLOUR_CODE.sub("", failure).strip()
    _, mark, cause = text.rpartition(FAILURE_MARK)
    if mark:
        return cause.splitlines()[0]
    _, _, last_line = text.rpartition("\n")
    return last_line
