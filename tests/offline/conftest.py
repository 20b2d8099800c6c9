import pytest

from serve_app import LLM


@pytest.fixture(scope="session")
def llm():
    with LLM("easel-demo", max_batch_size=4, kv_cache_gb=0.1) as llm:
        yield llm
