"""A Celery worker and a Potatoq worker consume one queue."""

from collections import Counter

import pytest

from tests.support.wait import until

HOSTS = {"celery@interop", "potatoq@interop"}


@pytest.fixture(scope="module")
def producer(open_cluster):
    with open_cluster() as cluster:
        for make in ("celery", "potatoq"):
            cluster.worker(make, "-Q", f"celery,only-{make}")
        producer = cluster.producer("celery")
        seen = set()
        until(lambda: seen.update(backlog(producer, 6)) or seen == HOSTS, 60)
        yield producer


def backlog(producer, count):
    """Send tasks all at once, and count how many each worker ran."""
    call = "[result.get(timeout=60) for result in [nap.delay(0.04) for _ in range(count)]]"
    return Counter(producer(call, count=count))


def test_each_takes_a_fair_share_of_a_backlog(producer):
    shares = backlog(producer, 80)
    assert all(shares[host] >= 20 for host in HOSTS), shares


def test_each_takes_a_fair_share_of_a_trickle(producer):
    # Both are idle whenever a task arrives, so this is decided by how each one waits.
    shares = Counter(producer("[nap.delay(0.02).get(timeout=60) for _ in range(80)]"))
    assert all(shares[host] >= 16 for host in HOSTS), shares


@pytest.mark.parametrize(("first", "second"), [("celery", "potatoq"), ("potatoq", "celery")])
def test_a_retry_passes_from_one_to_the_other(producer, first, second):
    call = "describe.apply_async([1, second], queue=first, headers={'tenant': 'acme'}).get(timeout=60)"
    seen = producer(call, first=f"only-{first}", second=f"only-{second}")
    assert (seen["hostname"], seen["retries"], seen["headers"]["tenant"]) == (f"{second}@interop", 1, "acme")
