"""Celery's native delayed delivery, which its producers use and only its workers declare."""

import pytest

from tests.celery_interop.cluster import Cluster
from tests.support.processes import Processes

pytestmark = pytest.mark.slow

NATIVE = {"task_default_queue_type": "quorum", "task_default_exchange_type": "topic"}


def test_a_celery_producers_countdown_works_with_only_our_worker(rabbitmq_url, vhost, tmp_path):
    with Cluster(Processes(tmp_path), broker_url=rabbitmq_url, result_backend="rpc://", **NATIVE) as cluster:
        ours = cluster.worker("potatoq", "-l", "INFO")
        ours.wait_for_log("ready", 120)
        run = cluster.producer("celery")
        assert run("divide.apply_async((6, 2), countdown=3).get(timeout=60)") == 3
        assert "celery_delayed_27" in vhost.queues()

        assert ours.stop() == 0
        theirs = cluster.worker("celery", "-l", "INFO")
        assert run("divide.apply_async((14, 2), countdown=2).get(timeout=60)") == 7
        assert "PRECONDITION_FAILED" not in theirs.log
