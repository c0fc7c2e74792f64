"""Tests on pytest-celery's fixtures, with local processes in place of its containers.

test_pytest_celery.py runs this file, with Celery's client and with ours.
"""

import os

import pytest
from celery import chord
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryTestWorker, CeleryWorkerCluster
from pytest_celery.vendors.worker import tasks

from tests.support.processes import Processes

WORKER_APP = """
    import os
    from celery import Celery

    # Importing pytest-celery's tasks creates a second app, which the worker must not take for its own.
    app = Celery(broker=os.environ["BROKER"], backend=os.environ["BACKEND"])
    app.conf.update(imports=["pytest_celery.vendors.worker.tasks"], task_lease_seconds=2)
"""


class LocalServer:
    def __init__(self, url):
        self.celeryconfig = {"url": url, "host_url": url}

    def ready(self):
        return True

    def teardown(self):
        """The server belongs to the outer test."""


class LocalWorker:
    """What pytest-celery asks of a worker's container."""

    id = "local"

    def __init__(self, processes, make):
        self.name, self._processes = make, processes
        self.restart()

    def restart(self, timeout=None):
        flags = ["-c", "1", "-l", "info", "-n", f"{self.name}@local", "-Q", self.name, "--without-mingle"]
        self._process = self._processes.start(self.name, "-A", "worker_app", "worker", *flags)

    def worker_name(self):
        return self.name

    worker_queue = worker_name

    @property
    def status(self):
        return "running" if self._process.alive() else "exited"

    def ready(self):
        return bool(self._process.wait_for_log("ready"))

    def logs(self):
        return self._process.log

    def kill(self, signal):
        assert signal == "SIGKILL"
        self._process.kill()

    def reload(self):
        """The status is never stale."""

    def teardown(self):
        """The module's tests share it."""


@pytest.fixture(scope="module")
def local_workers(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("workers")) as processes:
        processes.write("worker_app.py", WORKER_APP)
        yield [LocalWorker(processes, make) for make in ("potatoq", "celery")]
        print(processes.logs())


@pytest.fixture
def celery_broker():
    return CeleryTestBroker(LocalServer(os.environ["BROKER"]))


@pytest.fixture
def celery_backend():
    return CeleryTestBackend(LocalServer(os.environ["BACKEND"]))


@pytest.fixture
def celery_worker_cluster(local_workers, celery_setup_app):
    return CeleryWorkerCluster(*(CeleryTestWorker(worker, celery_setup_app) for worker in local_workers))


def test_both_makes_are_ready_and_answer(celery_setup):
    assert type(celery_setup.app).__module__.startswith(os.environ["CLIENT"])
    assert celery_setup.ready(ping=True)
    replies = celery_setup.app.control.ping(
        [node.hostname() for node in celery_setup.worker_cluster], timeout=30
    )
    assert sorted(name for reply in replies for name in reply) == ["celery@local", "potatoq@local"]
    ours, theirs = celery_setup.worker_cluster
    assert "potatoq " in ours.logs().lower() and "[queues]" in theirs.logs()


def test_a_workflow_crosses_between_the_makes(celery_setup):
    header = [
        tasks.add.s(1, 2).set(queue="celery"),
        tasks.add_replaced.s(3, 4, queue="celery").set(queue="potatoq"),
    ]
    workflow = chord(header, tasks.xsum.s().set(queue="potatoq")) | tasks.add.s(10).set(queue="celery")
    assert workflow.delay().get(timeout=60) == 20


def test_a_failure_reaches_the_caller_and_the_log(celery_setup):
    result = tasks.fail.apply_async(queue="potatoq")
    with pytest.raises(RuntimeError, match="expected to fail"):
        result.get(timeout=60)
    celery_setup.worker.assert_log_exists(f"[{result.id}] raised unexpected")


def test_a_task_outlives_its_killed_worker(celery_setup):
    worker = celery_setup.worker
    result = tasks.sleep.apply_async((2,), queue="potatoq")
    worker.wait_for_log(f"[{result.id}] received")
    worker.kill()
    worker.restart()
    assert result.get(timeout=60) is True
