import importlib.util
import shutil
from functools import cache

import pytest

import tests.support.interpreter  # noqa: F401 (before anything imports Triton)

# isort: split
from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.engine.decoding.costs import Costs
from serve_app.engine.engine import Engine
from serve_app.engine.loading.loader import load, load_reference
from serve_app.engine.options import EngineOptions
from serve_app.gemma.vocabulary import Vocabulary
from tests.support import checkpoints, layouts

if importlib.util.find_spec("hypothesis"):  # tests/gpu runs on machines without it
    from hypothesis import HealthCheck, settings

    settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return checkpoints.save(checkpoints.random_model(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load(Checkpoint(str(tiny_folder)), EngineOptions())


@pytest.fixture(scope="session")
def reference(tiny_folder):
    return load_reference(Checkpoint(str(tiny_folder)), EngineOptions())


@pytest.fixture(scope="session")
def quantized_folders(tmp_path_factory):
    """For a layout, its folder and its decoded twin's."""
    return cache(lambda layout: layouts.write(layout, tmp_path_factory.mktemp(layout)))


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy of the tiny checkpoint, to damage."""
    return shutil.copytree(tiny_folder, tmp_path / "copy")


@pytest.fixture(scope="session")
def vocabulary(tiny_folder):
    return Vocabulary(tiny_folder / "tokenizer.json", tiny_folder / "tokenizer_config.json")


@pytest.fixture(scope="session")
def published_folder(tmp_path_factory):
    return checkpoints.unpack_published(tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="session")
def published_vocabulary(published_folder):
    return Vocabulary(published_folder / "tokenizer.json", published_folder / "tokenizer_config.json")


@pytest.fixture(scope="session")
def demo_engine():
    engine = Engine.of(Checkpoint(DEMO_MODEL), EngineOptions(kv_cache_gb=1), 300, lambda load: None)
    engine.core.costs = Costs()  # Measured ones would make its drafts depend on the machine's load.
    yield engine
    engine.close()
