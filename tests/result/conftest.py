import pytest

from tests.support.apps import CeleryDefaults


@pytest.fixture(params=["redis", "memory"])
def app(request, redis_url):
    return CeleryDefaults(backend=redis_url if request.param == "redis" else "cache+memory://")
