from collections.abc import Iterator

import pytest

from tests.contract.harness import Harness, Worker


@pytest.fixture
def harness(redis_url: str) -> Iterator[Harness]:
    with Harness(redis_url) as harness:
        yield harness


@pytest.fixture
def worker(harness: Harness) -> Worker:
    return harness.worker()
