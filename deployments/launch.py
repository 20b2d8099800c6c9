"""`easel serve`: run the graph in the foreground, on the running cluster or on one of its own."""

import ipaddress
import logging
import os
import re
import signal
import socket
import time
from contextlib import suppress
from types import FrameType

import ray
from ray import serve
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from deployments.app import announce, graph
from deployments.choice import named_checkpoint
from deployments.logs import FAILURE_MARK, RAY_LOGGING, use_serve_log
from serve_app.api.service import served_name
from serve_app.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.configuration import Configuration
from serve_app.errors import StartupError

APPLICATION = "easel"
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")
_STOP_GRACE_S = 10


def launch(configuration: Configuration, host: str, port: int, console: Console) -> None:
    settings = configuration.settings
    if not settings.api_keys and not _is_loopback(host):
        console.print(
            f"Warning: anyone who can reach {host}:{port} can use this server. Set --api-key.", style="yellow"
        )
    if settings.model:  # before Ray starts, so that a mistake costs no wait
        named_checkpoint(settings, settings.model)
    deployed = False
    try:
        own_cluster = _connect()
        settings, checkpoint = announce(configuration)
        if own_cluster:
            _require_free(host, port)
            checkpoint.tensor_files()  # Here the hub can draw its progress bars.
        else:
            _require_not_deployed()
        application, deployed = graph(settings, checkpoint), True
        _deploy(application, host, port, console)
        console.print(_welcome(configuration, checkpoint, host, port), soft_wrap=True, markup=False, highlight=False)
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        console.print("Stopping.")
    finally:
        if deployed:
            _withdraw()
        ray.shutdown()


def _connect() -> bool:
    """Returns whether it had to start a cluster."""
    carried = {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}
    try:
        ray.init(logging_level=logging.ERROR, runtime_env={"env_vars": carried})
    except ConnectionError as error:
        raise StartupError(f"the Ray cluster cannot be reached: {error}") from None
    for number in (signal.SIGINT, signal.SIGTERM):  # after Ray has set its own
        signal.signal(number, _interrupt)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    use_serve_log(logging.StreamHandler())
    return bool(ray._private.worker.global_worker.node.is_head())


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _deploy(application: object, host: str, port: int, console: Console) -> None:
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    try:
        with Progress(*columns, console=console, transient=True) as progress:
            progress.add_task("Loading the model and warming up")
            serve.start(
                proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=RAY_LOGGING
            )
            serve.run(application, name=APPLICATION)
    except Exception as error:
        text = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join([str(error), *_failure_messages()])).strip()
        cause = text.rpartition(FAILURE_MARK)[2].splitlines()[0] if FAILURE_MARK in text else text.rpartition("\n")[2]
        raise StartupError(cause or type(error).__name__) from None


def _failure_messages() -> list[str]:
    """Serve's own error names only the deployment that failed."""
    with suppress(Exception):
        deployments = serve.status().applications[APPLICATION].deployments.values()
        return [deployment.message for deployment in deployments if deployment.status == "DEPLOY_FAILED"]
    return []


def _withdraw() -> None:
    """Running streams get a moment to finish. On a shared cluster they go on draining after we have left."""
    with suppress(KeyboardInterrupt, Exception):
        serve.delete(APPLICATION, _blocking=False)
        deadline = time.monotonic() + _STOP_GRACE_S
        while APPLICATION in serve.status().applications and time.monotonic() < deadline:
            time.sleep(0.2)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port}: {error.strerror or error}") from None


def _require_not_deployed() -> None:
    """We would replace it, and delete it when we stop."""
    running = serve.status().applications.get(APPLICATION)
    if running and running.status not in ("DELETING", "DEPLOY_FAILED"):
        raise StartupError("the running Ray cluster already serves Easel. Stop that first, or set RAY_ADDRESS=local")


def _welcome(configuration: Configuration, checkpoint: Checkpoint, host: str, port: int) -> str:
    reachable = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    url, name = f"http://{reachable}:{port}", served_name(configuration.settings, checkpoint)
    key = " -H 'Authorization: Bearer YOUR_KEY'" if configuration.settings.api_keys else ""
    toy = " (a toy for trying the server)" if checkpoint.model == DEMO_MODEL else ""
    return (
        f"\nEasel is serving {name}{toy} at {url}\n\n"
        f"  Watch it write:  {url}/playground\n"
        f"  Chat here:       easel chat --url {url}\n"
        f"  Or try:          curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"""                     -d '{{"model": "{name}", "messages": [{{"role": "user", "content": "Hello"}}]}}'\n"""
    )
