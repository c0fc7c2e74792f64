"""A full collection is rare in a worker, so what a failed connection holds must be freed without one."""

import gc
import socket
import tracemalloc
import weakref
from contextlib import closing, suppress

import pytest

from potatoq.brokers import open_broker
from potatoq.brokers.values import BrokerConfig
from potatoq.exceptions import PublishError
from tests.contract.harness import task
from tests.support.servers import HOST


@pytest.mark.parametrize("scheme", ["redis", "amqp", "postgresql"])
def test_a_connection_that_was_never_answered_leaves_nothing_behind(scheme):
    with socket.create_server((HOST, 0)) as silent:
        url = f"{scheme}://user:password@{HOST}:{silent.getsockname()[1]}/0"
        with closing(open_broker(BrokerConfig(url))) as broker:

            def fail():
                local = {"a worker's frames hold its slots, and so their pipes"}
                with suppress(PublishError):
                    broker.publish([task("t")], 0.05, retry=False)
                return weakref.ref(local)

            gc.collect()
            gc.disable()
            tracemalloc.start()
            try:
                fail()
                before = tracemalloc.get_traced_memory()[0]
                assert fail()() is None
                assert tracemalloc.get_traced_memory()[0] - before < 60_000
            finally:
                tracemalloc.stop()
                gc.enable()
