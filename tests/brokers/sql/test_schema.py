from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from potatoq.brokers.sql import schema
from potatoq.exceptions import ImproperlyConfigured
from tests.brokers.sql.helpers import drain, execute, send


def test_the_schema_is_created_once_when_many_start_together(url, connect):
    brokers = [connect(url) for _ in range(8)]
    together = Barrier(len(brokers))

    def start(number):
        together.wait()
        send(brokers[number], str(number))

    with ThreadPoolExecutor(len(brokers)) as pool:
        list(pool.map(start, range(len(brokers))))

    assert sorted(drain(brokers[0])) == list("01234567")
    assert execute(url, "SELECT version FROM potatoq_schema") == [(schema.VERSION,)]


def test_a_schema_from_a_newer_release_is_refused_and_left_alone(url, broker, connect):
    send(broker, "accepted")
    execute(url, "UPDATE potatoq_schema SET version = 99")

    with pytest.raises(ImproperlyConfigured, match=r"version 99 .* Upgrade Potatoq"):
        send(connect(url), "refused")

    assert execute(url, "SELECT version FROM potatoq_schema") == [(99,)]
    assert execute(url, "SELECT task_id FROM potatoq_messages") == [("accepted",)]
