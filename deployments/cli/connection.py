"""Join the running Ray cluster, or start one, for a command that runs in the foreground."""

import logging
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import psutil
import ray

from deployments import ray_internals
from deployments.logs import use_serve_log
from serve_app.errors import StartupError

_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_HUB_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


class Connection(NamedTuple):
    owns_the_cluster: bool  # This command started it, and it stops with the command.
    dashboard_address: str | None


def connect(command: str) -> Connection:
    """From here on, SIGTERM raises KeyboardInterrupt as Ctrl-C does."""
    ray_internals.set_command_line(command)  # Its flags may hold keys.
    children = set(psutil.Process().children())
    try:
        context = ray.init(logging_level=logging.ERROR, runtime_env={"env_vars": hub_variables(os.environ)})
    except ConnectionError as error:
        raise StartupError(f"the Ray cluster cannot be reached: {error}") from None
    for number in (signal.SIGINT, signal.SIGTERM):  # after Ray has set its own
        signal.signal(number, _interrupt)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    use_serve_log(logging.StreamHandler())
    started = set(psutil.Process().children()) - children  # Joining a cluster starts no process.
    return Connection(bool(started), context.dashboard_url)


def hub_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """For a running cluster, whose workers have neither this shell's variables nor its folder."""
    folders = {name: Path(os.path.expandvars(environment[name])) for name in _HUB_FOLDERS if environment.get(name)}
    absolute = {name: str(folder.expanduser().absolute()) for name, folder in folders.items()}
    return absolute | {name: environment[name] for name in _HUB_VARIABLES if name in environment}


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt
