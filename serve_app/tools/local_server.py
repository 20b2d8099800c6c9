"""A real server in a child process, with a Ray of its own that stays on loopback."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from serve_app.tools.client import get

_START_TIMEOUT_S = 900
_STOP_TIMEOUT_S = 40
_POLL_INTERVAL_S = 0.3
_INHERITED = ("PATH", "LANG", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "PYTHONPATH")
_QUIET_PORTS = range(20_000, 32_768)  # above those of Ray's workers, and below those that the system hands out
# Each is given once, and in an order of this process's own, so that servers that start together do not meet.
_ports = iter(random.SystemRandom().sample(_QUIET_PORTS, len(_QUIET_PORTS)))


def free_port() -> int:
    """One that stays free while a server starts. Port 0 would not: the system hands those to Ray's own sockets too."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"no port from {_QUIET_PORTS.start} to {_QUIET_PORTS.stop - 1} is free")


@contextmanager
def isolated_environment() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(prefix="easel", ignore_cleanup_errors=True) as home:
        # Without this file Ray's dashboard asks cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        yield inherited | {
            "HOME": home,
            "RAY_TMPDIR": home,  # so that it does not join a cluster that is already running
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes the node's address 127.0.0.1
            "RAY_worker_niceness": "0",  # By default any other busy process starves Ray's workers.
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
        }


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def descendants(self, title: str = "") -> list[psutil.Process]:
        found = []
        with suppress(psutil.Error):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if title in " ".join(process.cmdline()):
                        found.append(process)
        return found

    def wait_until_healthy(self, url: str) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, ValueError):
                get(f"{url}/health")
                return
            time.sleep(_POLL_INTERVAL_S)
        raise RuntimeError(f"the server did not start:\n{self.log[-4000:]}")


@contextmanager
def running(command: Sequence[str], environment: Mapping[str, str], folder: Path | None = None) -> Iterator[Child]:
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            command,
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
        )
        child = Child(process, Path(log.name))
        try:
            yield child
        finally:
            started = child.descendants()
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)
            process.kill()
            for straggler in started:
                with suppress(psutil.Error):
                    straggler.kill()
            process.wait()


@contextmanager
def local_server(model: str, **settings: object) -> Iterator[tuple[str, Child]]:
    port = free_port()
    flags = [f"--set={name}={value}" for name, value in settings.items() if value is not None]
    command = [sys.executable, "-m", "deployments.cli", "serve", model, f"--port={port}", *flags]
    with isolated_environment() as environment, running(command, environment) as child:
        child.wait_until_healthy(f"http://127.0.0.1:{port}")
        yield f"http://127.0.0.1:{port}", child
