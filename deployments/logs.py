"""Send Easel's log lines where Ray Serve sends its own: the replica's file, and the console."""

import logging

FAILURE_MARK = "Easel cannot start: "
RAY_LOGGING = {"log_level": "WARNING", "enable_access_log": False}  # The ingress logs one line a request itself.


def use_serve_log(instead: logging.Handler | None = None) -> None:
    handlers = [instead] if instead else logging.getLogger("ray.serve").handlers or [logging.StreamHandler()]
    for name in ("serve_app", "deployments"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = list(handlers), False
        logger.setLevel(logging.INFO)


def hide_arguments() -> None:
    """A worker's set-up hook. Ray logs an application's `args`, keys and paths included, before it imports us."""

    def without_arguments(record: logging.LogRecord) -> bool:
        if isinstance(record.msg, str) and record.msg.startswith("Importing application"):
            record.msg = record.msg.partition(" with arguments ")[0]
        return True

    logging.getLogger("ray.serve").addFilter(without_arguments)
