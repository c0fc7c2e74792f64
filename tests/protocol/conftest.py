import pytest

from tests.protocol.bench import Bench


@pytest.fixture
def bench(redis_url):
    with Bench(redis_url) as bench:
        yield bench
