import pytest

from tests.beat.sent import Sent


@pytest.fixture
def sent(redis_client):
    return Sent(redis_client)
