import pytest

from tests.support import cluster as clusters


@pytest.fixture(scope="session")
def cluster():
    """Two Ray nodes, of which one has two logical GPUs. Each test deploys what it needs."""
    with clusters.cluster() as cluster:
        cluster.add_gpu_node(gpus=2)
        yield cluster
