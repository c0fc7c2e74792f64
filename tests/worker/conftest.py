import pytest

from tests.worker.cluster import Cluster


@pytest.fixture
def cluster(processes, redis_url):
    with Cluster(processes, redis_url) as cluster:
        yield cluster
