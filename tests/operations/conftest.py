import pytest

from tests.operations.site import Site


@pytest.fixture
def site(processes, redis_url):
    site = Site(processes, redis_url)
    with site.app:
        yield site
