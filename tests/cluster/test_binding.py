"""Easel inside someone else's application, which `serve run` imports before Ray has started."""

import os
import subprocess
from pathlib import Path

import pytest

from serve_app.tools.local_server import free_port, isolated_environment, running
from tests.support.cluster import ROOT, program
from tests.support.manual import blocks
from tests.support.serving import Clients, eventually

TWO_GRAPHS = """
from deployments.retrieval import app as retrieval, build_graph, serve
from fastapi import FastAPI

api = FastAPI()


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Model:
    def __init__(self, first, second):
        self.graphs = {"first": first, "second": second}

    @api.post("/")
    async def respond(self, graph: str, body: dict):
        return await self.graphs[graph].responses.remote(body)


names = ("first", "second")
both = Model.bind(*(build_graph(model="easel-demo", served_model_name=name) for name in names))
serve.start(http_options={"host": "127.0.0.1", "port": PORT})
serve.run(retrieval, name="retrieval", route_prefix="/notes")
serve.run(both, blocking=True)
"""


@pytest.fixture(scope="module")
def server():
    port = free_port()
    with isolated_environment() as environment:
        home = Path(environment["HOME"])
        (home / "deployments").mkdir()
        (home / "deployments/retrieval.py").write_text(blocks("composing.md", "Bind it", "python")[0])
        (home / "main.py").write_text(TWO_GRAPHS.replace("PORT", str(port)))
        environment |= {"PYTHONPATH": os.pathsep.join([str(home), str(ROOT)])}
        with running([program("python"), "main.py"], environment, home) as child:
            server = Clients(f"http://127.0.0.1:{port}")
            server.environment = environment
            eventually(lambda: "'default' is ready" in child.log or child.process.poll() is not None, 300)
            assert child.process.poll() is None, child.log
            yield server


def test_the_manuals_application_answers_from_its_notes(server):
    reply = server.http.get("/notes/ask", params={"question": "When is the lamp lit?"})
    assert reply.json() == {"answer": "The lamp is lit at dusk."}


def test_an_error_of_easels_keeps_its_status_in_a_fastapi_route(server):
    reply = server.post("/", {"input": "Hello", "temperature": 9}, params={"graph": "first"})
    assert reply.status_code == 400
    assert reply.json()["detail"].startswith("temperature")


def test_two_graphs_in_one_application_are_apart(server):
    replies = [server.post("/", {"input": "Hello"}, params={"graph": name}).json() for name in ("first", "second")]
    assert [reply["model"] for reply in replies] == ["first", "second"]


def test_easel_scale_tells_them_apart(server):
    def scale(*flags):
        done = subprocess.run([program("easel"), "scale", *flags], env=server.environment, capture_output=True)
        return (done.stdout + done.stderr).decode()

    assert "retrieval, default/EaselModel, default/EaselModel_1" in scale()
    assert "from 0 to 1 model replicas" in scale("--name", "default/EaselModel_1", "--min", "0")
