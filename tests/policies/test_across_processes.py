"""The policies that need a process to die, or real Celery to send."""

import json

import pytest

from tests.support.apps import CeleryDefaults
from tests.support.wait import until

APP = """
    import os, time
    from celery import Celery

    app = Celery("shop", broker=os.environ["BROKER"], backend=os.environ["BROKER"])
    app.conf.task_lease_seconds = int(os.environ.get("LEASE", 30))

    @app.task(concurrency_limit=1)
    def exclusive(label):
        print(f"began {label}")
        while os.environ.get("HANG"):
            time.sleep(1)
        return label

    @app.task(unique_for=600)
    def charge(order):
        print(f"charged {order}")
        return order
"""


@pytest.fixture
def client(processes, redis_url):
    processes.write("shop.py", APP)
    processes.env["BROKER"] = redis_url
    with CeleryDefaults(broker=redis_url, backend=redis_url, set_as_current=False) as client:
        yield client


def start_worker(processes, slots, **env):
    return processes.potatoq("-A", "shop", "worker", "-c", str(slots), env=env)


def test_a_killed_worker_frees_its_permit(processes, client):
    doomed = start_worker(processes, 2, HANG="1", LEASE="3")
    results = [client.send_task("shop.exclusive", [label]) for label in "ab"]
    doomed.wait_for_log("began")
    until(lambda: client.broker.inspection.depth("celery").throttled == 1)
    doomed.kill()
    start_worker(processes, 1, LEASE="3")
    assert [result.get(60) for result in results] == ["a", "b"]


def test_the_worker_drops_the_duplicates_of_a_celery_producer(processes, client):
    worker = start_worker(processes, 1)
    source = "import json, shop; print(json.dumps([shop.charge.delay(n).id for n in (1, 1, 2)]))"
    first, duplicate, other = map(client.AsyncResult, json.loads(processes.python(source)))
    assert (first.get(60), other.get(60)) == (1, 2)
    assert (worker.log.count("charged 1"), worker.log.count("charged 2")) == (1, 1)
    assert duplicate.state == "REVOKED" and first.id in str(duplicate.result)
