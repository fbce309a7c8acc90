import pytest
from cluster.local_cluster import local_cluster


@pytest.fixture
def cluster(ray_cluster):
    """The shared cluster, of the nodes "head" and "other"."""
    with ray_cluster.environment():
        yield ray_cluster


@pytest.fixture
def own_cluster():
    """A cluster with no nodes yet, for tests that add and remove them."""
    with local_cluster() as cluster, cluster.environment():
        yield cluster
