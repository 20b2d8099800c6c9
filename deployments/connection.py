"""Join the running Ray cluster, or start one, for a command that runs in the foreground."""

import logging
import os
import signal
from types import FrameType

import ray

from deployments import ray_internals
from deployments.logs import use_serve_log
from serve_app.errors import StartupError

_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


def connect(command: str) -> bool:
    """Returns whether it had to start a cluster. From here on, SIGTERM raises KeyboardInterrupt as Ctrl-C does."""
    carried = {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}
    ray_internals.set_command_line(command)  # Its flags may hold keys.
    try:
        ray.init(logging_level=logging.ERROR, runtime_env={"env_vars": carried})
    except ConnectionError as error:
        raise StartupError(f"the Ray cluster cannot be reached: {error}") from None
    for number in (signal.SIGINT, signal.SIGTERM):  # after Ray has set its own
        signal.signal(number, _interrupt)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    use_serve_log(logging.StreamHandler())
    return ray_internals.owns_the_cluster()


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt
