"""The rpc:// backend, between either make of producer and of worker."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from potatoq import Potatoq
from potatoq.canvas import chord
from potatoq.exceptions import ImproperlyConfigured, NotRegistered, TimeoutError
from tests.celery_interop.cluster import Cluster
from tests.support.processes import Processes
from tests.support.wait import until


@pytest.mark.parametrize(("producer", "worker"), [("celery", "potatoq"), ("potatoq", "celery")])
def test_results_cross_between_celery_and_potatoq(rabbitmq_url, tmp_path, producer, worker):
    with Cluster(Processes(tmp_path), broker_url=rabbitmq_url, result_backend="rpc://") as cluster:
        cluster.worker(worker)
        run = cluster.producer(producer)
        assert run("divide.delay(6, 2).get(timeout=60)") == 3
        assert run("(divide.s(8, 2) | divide.s(2)).delay().get(timeout=60)") == 2
        assert run("celery.group(divide.s(n, 1) for n in range(3)).delay().get(timeout=60)") == [0, 1, 2]
        assert run("type(raised(divide.delay(1, 0))).__name__") == "ZeroDivisionError"


def test_threads_share_handles_and_see_each_state(cluster):
    cluster.worker(task_track_started=True)
    result, _ = cluster.begin("gated", "t")
    until(lambda: result.state == "STARTED")
    cluster.open("t")
    keys = [str(number) for number in range(20)]
    with ThreadPoolExecutor(4) as threads:
        handles = list(threads.map(lambda key: cluster.send("quick", key), keys))
        assert list(threads.map(lambda handle: handle.get(60), reversed(handles))) == keys[::-1]
    assert result.get(60) == "a"


def test_results_can_be_awaited(cluster):
    async def await_results():
        keys = [str(number) for number in range(10)]
        assert await asyncio.gather(*(cluster.send("quick", key).aget(60) for key in keys)) == keys
        gated = cluster.send("gated", "t")
        with pytest.raises(TimeoutError):
            await gated.aget(0.1)
        cluster.open("t")
        assert await gated.aget(60) == "a"
        with pytest.raises(NotRegistered):
            await cluster.send("unknown").aget(60)

    cluster.worker()
    asyncio.run(await_results())


def test_results_outlast_the_callers_connection(cluster, proxy):
    cluster.worker()
    cluster.client.conf.broker_url = proxy.url
    result, _ = cluster.begin("gated", "t")
    assert result.state == "PENDING"
    proxy.cut()
    cluster.open("t")
    assert result.get(60) == "a"


def test_a_chord_is_refused_with_the_fix(cluster):
    part = cluster.client.signature("jobs.quick", ("t",))
    with pytest.raises(NotImplementedError, match="Redis or SQL"):
        chord([part], part, app=cluster.client).delay()


def test_another_broker_is_refused():
    with pytest.raises(ImproperlyConfigured, match="amqp://"):
        _ = Potatoq(broker="memory://", backend="rpc://", set_as_current=False).backend
