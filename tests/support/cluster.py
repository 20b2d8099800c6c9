"""Real Ray nodes on loopback, driven as an operator would: `ray start`, `serve deploy`, `serve status`."""

import shlex
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from serve_app.tools.local_server import free_port, isolated_environment, running
from tests.support.manual import recipes
from tests.support.serving import Clients, eventually

ROOT = Path(__file__).parents[2]


def program(name):
    return str(Path(sys.executable).parent / name)


def application(**changes):
    """The shipped serve_config.yaml's. A change that is not one of an application's own keys goes into its `args`."""
    (shipped,) = yaml.safe_load((ROOT / "serve_config.yaml").read_text())["applications"]
    own = {
        name: changes.pop(name) for name in ("name", "route_prefix", "import_path", "deployments") if name in changes
    }
    return shipped | own | {"args": shipped["args"] | changes}


def config(port, *applications):
    shipped = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    return shipped | {"http_options": shipped["http_options"] | {"port": port}, "applications": list(applications)}


def write_config(path, port, *applications):
    path.write_text(yaml.safe_dump(config(port, *applications)))
    return str(path)


@contextmanager
def serve_run(variables=None, **changes):
    """Yields before the server is up."""
    port = free_port()
    with isolated_environment() as environment:
        path = write_config(Path(environment["HOME"], "config.yaml"), port, application(**changes))
        with running([program("serve"), "run", path], environment | (variables or {}), ROOT) as child:
            server = Clients(f"http://127.0.0.1:{port}")
            server.child = child
            server.environment = environment
            yield server


class Cluster(Clients):
    """Started by the recipe in docs/operations.md, with ports of its own."""

    def __init__(self, environment, stack):
        self.port = free_port()
        dashboard = free_port()
        gcs = free_port()
        super().__init__(f"http://127.0.0.1:{self.port}")
        self.environment = environment | {"PYTHONPATH": str(ROOT), "RAY_metrics_report_interval_ms": "3000"}
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        self.home = Path(environment["HOME"])
        self._stack = stack
        (make_token, export, start_head, _), *_ = recipes("operations.md", "A cluster by `ray start`")
        variable, value = export.removeprefix("export ").split("=")
        self.environment[variable] = value
        token = self.run(make_token).strip().splitlines()[-1]
        self.dashboard = httpx.Client(
            base_url=f"http://127.0.0.1:{dashboard}",
            headers={"authorization": f"Bearer {token}"},
            timeout=60,
            trust_env=False,
        )
        self.head = self._start(
            *(*shlex.split(start_head), "--block", "--num-cpus=1", "--num-gpus=0"),
            *(f"--port={gcs}", f"--dashboard-port={dashboard}", "--object-store-memory=200000000"),
            *(f"--metrics-export-port={free_port()}", f"--dashboard-agent-listen-port={free_port()}"),
            *("--min-worker-port=0", "--max-worker-port=0", f"--ray-client-server-port={free_port()}"),
        )
        self.environment |= {"RAY_ADDRESS": f"127.0.0.1:{gcs}", "RAY_DASHBOARD_ADDRESS": str(self.dashboard.base_url)}
        self.worker = None

    def add_gpu_node(self, gpus):
        self.worker = self._start(sys.executable, "-m", "tests.support.gpu_node", str(gpus), str(free_port()))

    def run(self, command, status=0):
        """In a shell on the head node. Returns what it printed."""
        done = subprocess.run(command, shell=True, env=self.environment, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    def deploy(self, wait=True, **changes):
        self.deploy_all([application(**changes)], wait)
        if wait:
            eventually(lambda: self.http.get("/health").is_success)

    def deploy_all(self, applications, wait=True):
        """Through the dashboard's REST API, which `serve deploy` and KubeRay call too."""
        self.dashboard.put("/api/serve/applications/", json=config(self.port, *applications)).raise_for_status()
        for each in applications if wait else ():
            assert self.settled(each["name"]) == "RUNNING", self.application(each["name"])

    def settled(self, name="easel"):
        return eventually(lambda: {self.application(name).get("status")} & {"RUNNING", "DEPLOY_FAILED"}, 240).pop()

    def application(self, name="easel"):
        time.sleep(0.8)  # Callers poll, and an answer costs the dashboard much of a core.
        return self.dashboard.get("/api/serve/applications/").json()["applications"].get(name, {})

    def replicas(self, deployment="Model", state="RUNNING", name="easel"):
        replicas = self.application(name)["deployments"].get(deployment, {}).get("replicas", [])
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
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        return [sample[:3] for family in families for sample in family.samples]

    def _start(self, *command):
        node = self._stack.enter_context(running(command, self.environment))
        eventually(lambda: "block forever" in node.log or node.process.poll() is not None, 120)
        assert node.process.poll() is None, node.log
        return node


@contextmanager
def cluster(variables=None):
    with isolated_environment() as environment, ExitStack() as stack:
        yield Cluster(environment | (variables or {}), stack)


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
