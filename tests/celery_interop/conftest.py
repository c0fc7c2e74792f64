"""Every test here that does not name a broker runs on each of BROKERS."""

from contextlib import contextmanager

import pytest

from tests.celery_interop.cluster import Cluster
from tests.support.processes import Processes

BROKERS = ["redis", "rabbitmq"]


@pytest.fixture(scope="module", params=BROKERS)
def broker_server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def broker_url(broker_server):
    url = broker_server.fresh_url()
    yield url
    broker_server.discard(url)


@pytest.fixture
def cluster(broker_url, redis_url, tmp_path):
    with Cluster(Processes(tmp_path), broker_url=broker_url, result_backend=redis_url) as cluster:
        yield cluster
        print(cluster.logs())  # pytest shows this only if the test failed


@pytest.fixture(scope="module")
def open_cluster(broker_server, redis_server, tmp_path_factory):
    """Opens a cluster for the tests of a module to share."""

    @contextmanager
    def open_cluster(**settings):
        urls = {"broker_url": broker_server.fresh_url(), "result_backend": redis_server.fresh_url()}
        with Cluster(Processes(tmp_path_factory.mktemp("cluster")), **urls, **settings) as cluster:
            yield cluster

    return open_cluster
