import shutil
from contextlib import ExitStack

import pytest

from serve_app.store.entries import Retention
from serve_app.store.redis import RedisStore
from serve_app.store.sqlite import SqliteStore
from serve_app.tools.local_server import free_port, running
from tests.support.serving import eventually


@pytest.fixture
def start_redis(tmp_path):
    """Takes the server's flags, and gives its URL and its process."""
    if not (program := shutil.which("redis-server")):
        pytest.skip("redis-server is not installed")

    def start(*flags):
        port = free_port()
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *flags]
        child = servers.enter_context(running(command, {}, tmp_path))
        eventually(lambda: "Ready to accept" in child.log or child.process.poll() is not None)
        if "Bad directive" in child.log:
            pytest.skip("this redis-server is too old for the test's flags")
        assert child.process.poll() is None, child.log
        return f"redis://127.0.0.1:{port}", child.process

    with ExitStack() as servers:
        yield start


@pytest.fixture
def redis(start_redis):
    return start_redis()


@pytest.fixture(params=["sqlite", "redis"])
def open_store(request, tmp_path):
    if request.param == "sqlite":
        return lambda seconds=60, size=1000: SqliteStore(str(tmp_path / "new/store.db"), Retention(seconds, size))
    url, _ = request.getfixturevalue("redis")
    return lambda seconds=60, size=1000: RedisStore(url, Retention(seconds, size))
