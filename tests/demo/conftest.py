import pytest

from serve_app.checkpoints.checkpoint import DEMO_MODEL
from tests.support.serving import engine_backend, serving


@pytest.fixture
def demo(demo_engine, tmp_path):
    with serving(DEMO_MODEL, engine_backend(demo_engine), tmp_path) as server:
        yield server
