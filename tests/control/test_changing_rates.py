"""A limit that is lifted leaves no task waiting under the old one."""

import pytest

from potatoq import Potatoq
from potatoq.worker.embedded import EmbeddedWorker
from tests.support.wait import until

HOURLY = {"name": "hourly", "rate_limit": "1/h", "ignore_result": False, "shared": False}


@pytest.fixture
def app(redis_url):
    with Potatoq(broker=redis_url) as app:
        yield app


def test_even_one_that_a_slot_is_just_turning_away(app):
    def lift_limit(n):
        if n == 2:  # after the slot has read its orders, and before it asks the gate
            worker.supervisor.steering.set_rate_limit("hourly", "")
        return n

    hourly = app.task(lambda n: n, concurrency_limit=1, concurrency_key=lift_limit, **HOURLY)
    with EmbeddedWorker(app) as worker:
        assert [hourly.delay(n).get(30) for n in (1, 2)] == [1, 2]


def test_even_on_a_worker_that_misses_the_command(app):
    app.conf.worker_enable_remote_control = False
    hourly = app.task(lambda n: n, **HOURLY)
    with EmbeddedWorker(app):
        results = [hourly.delay(n) for n in range(4)]
        until(lambda: app.broker.inspection.depth("celery").throttled == 3)
        app.control.rate_limit("hourly", None)
        assert [result.get(30) for result in results] == [0, 1, 2, 3]
