"""Real Ray nodes on loopback, driven as an operator would: `ray start`, `serve deploy`, `serve status`."""

import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml

from serve_app.tools.local_server import free_port, isolated_environment, running
from tests.support.serving import Clients, eventually

ROOT = Path(__file__).parents[2]
_SAMPLE = re.compile(r"^(\w+)\{(.*)\} (\S+)$", re.MULTILINE)


def program(name):
    return str(Path(sys.executable).parent / name)


def write_config(path, port, import_path=None, **args):
    """The shipped serve_config.yaml, on another port."""
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["http_options"]["port"] = port
    (application,) = config["applications"]
    application["args"] |= args
    application["import_path"] = import_path or application["import_path"]
    path.write_text(yaml.safe_dump(config))
    return str(path)


@contextmanager
def serve_run(variables=None, import_path=None, **args):
    """Yields before the server is up."""
    port = free_port()
    with isolated_environment() as environment:
        config = write_config(Path(environment["HOME"], "config.yaml"), port, import_path, **args)
        with running([program("serve"), "run", config], environment | (variables or {}), ROOT) as child:
            server = Clients(f"http://127.0.0.1:{port}")
            server.child = child
            yield server


class Cluster(Clients):
    def __init__(self, environment, stack):
        self._port, self._dashboard, self._gcs = free_port(), free_port(), free_port()
        super().__init__(f"http://127.0.0.1:{self._port}")
        self.environment = environment | {"RAY_ADDRESS": f"127.0.0.1:{self._gcs}", "PYTHONPATH": str(ROOT)}
        self.environment |= {"RAY_metrics_report_interval_ms": "1000", "RAY_AUTH_MODE": "disabled"}
        self.dashboard = f"http://127.0.0.1:{self._dashboard}"
        self._stack, self._metrics_ports = stack, []
        self.head = self._start(
            *(program("ray"), "start", "--head", "--block", "--num-cpus=1", "--num-gpus=0"),
            *(f"--port={self._gcs}", f"--dashboard-port={self._dashboard}", "--object-store-memory=200000000"),
            *(f"--metrics-export-port={self._metrics_port()}", f"--dashboard-agent-listen-port={free_port()}"),
            *("--min-worker-port=0", "--max-worker-port=0", f"--ray-client-server-port={free_port()}"),
        )
        self.worker = None

    def add_gpu_node(self, gpus):
        self.worker = self._start(sys.executable, "-m", "tests.support.gpu_node", str(gpus), str(self._metrics_port()))

    def deploy(self, wait=True, **args):
        config = write_config(Path(self.environment["HOME"], "config.yaml"), self._port, **args)
        command = [program("serve"), "deploy", config, f"--address={self.dashboard}"]
        subprocess.run(command, env=self.environment, check=True, capture_output=True, timeout=120)
        if wait:
            eventually(lambda: self.application().get("status") == "RUNNING", 180)
            eventually(lambda: self.http.get("/health").is_success)

    def application(self):
        found = httpx.get(f"{self.dashboard}/api/serve/applications/", trust_env=False, timeout=60).json()
        return found["applications"].get("easel", {})

    def replicas(self, deployment="Model", state="RUNNING"):
        replicas = self.application()["deployments"].get(deployment, {}).get("replicas", [])
        return [replica for replica in replicas if state in (None, replica["state"])]

    def process_of(self, replica):
        (process,) = (
            each
            for node in (self.head, self.worker)
            if node
            for each in node.descendants()
            if each.pid == replica["pid"]
        )
        return process

    def metrics(self):
        """(name, labels, value) for each sample of every node."""
        pages = [httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text for port in self._metrics_ports]
        samples = _SAMPLE.findall("\n".join(pages))
        return [(name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value)) for name, labels, value in samples]

    def _metrics_port(self):
        self._metrics_ports.append(free_port())
        return self._metrics_ports[-1]

    def _start(self, *command):
        node = self._stack.enter_context(running(command, self.environment))
        eventually(lambda: "block forever" in node.log or node.process.poll() is not None, 120)
        assert node.process.poll() is None, node.log
        return node


@contextmanager
def cluster():
    with isolated_environment() as environment, ExitStack() as stack:
        yield Cluster(environment, stack)


@contextmanager
def closed_port():
    """Ours, and with nothing listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
