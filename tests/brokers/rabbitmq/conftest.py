import pytest

from tests.brokers.rabbitmq.helpers import Vhost
from tests.contract.harness import Harness
from tests.support.proxy import Proxy
from tests.worker.cluster import Cluster


@pytest.fixture
def harness(rabbitmq_url):
    with Harness(rabbitmq_url) as harness:
        yield harness


@pytest.fixture
def vhost(rabbitmq_server, rabbitmq_url):
    with Vhost(rabbitmq_server, rabbitmq_url) as vhost:
        yield vhost


@pytest.fixture
def proxy(rabbitmq_url):
    with Proxy(rabbitmq_url) as proxy:
        yield proxy


@pytest.fixture
def cluster(processes, rabbitmq_url):
    """Real workers with RabbitMQ alone."""
    with Cluster(processes, rabbitmq_url, "rpc://") as cluster:
        yield cluster
