"""Servers for the API's tests: on a scripted model, or on the real engine with a tiny one."""

from contextlib import ExitStack

import pytest

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.engine import Engine
from serve_app.engine.options import EngineOptions
from tests.support.scripts import ScriptedBackend
from tests.support.serving import engine_backend, serving


@pytest.fixture
def start(tiny_folder, vocabulary, tmp_path):
    """Starts a server with the given settings. Its `model` says what the test tells it to."""
    with ExitStack() as servers:
        yield lambda **settings: servers.enter_context(
            serving(tiny_folder, ScriptedBackend(vocabulary), tmp_path, **settings)
        )


@pytest.fixture
def server(start):
    return start()


@pytest.fixture(scope="session")
def tiny_engine(tiny_folder):
    engine = Engine.of(Checkpoint(str(tiny_folder)), EngineOptions(kv_cache_gb=0.1), 300, lambda load: None)
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def real(tiny_folder, tiny_engine, tmp_path_factory):
    """A server on the real engine."""
    with serving(tiny_folder, engine_backend(tiny_engine), tmp_path_factory.mktemp("real")) as server:
        yield server
