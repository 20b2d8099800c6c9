from contextlib import ExitStack

import pytest

from tests.support.scripts import ScriptedBackend
from tests.support.serving import serving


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
