import pytest

from potatoq import Potatoq


@pytest.fixture(params=["redis", "sqlite"])
def broker_url(request, tmp_path):
    return (
        request.getfixturevalue("redis_url") if request.param == "redis" else f"sqlite:///{tmp_path}/queue.db"
    )


@pytest.fixture
def app(broker_url):
    app = Potatoq("shop", broker=broker_url, set_as_current=False)
    yield app
    app.close()
