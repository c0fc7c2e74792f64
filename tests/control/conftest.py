import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from potatoq.protocol.ids import new_id
from tests.support.apps import CeleryDefaults
from tests.support.processes import Processes
from tests.support.wait import until

PATIENCE = 60


class Site:
    """Workers on `controlled.py`, and a client of ours."""

    def __init__(self, processes, url):
        self.processes = processes
        self.settings = {"broker_url": url, "result_backend": url, "worker_pool_restarts": True}
        processes.env["SETTINGS"] = json.dumps(self.settings | {"payment_api_token": "hunter2"})
        shutil.copy(Path(__file__).with_name("controlled.py"), processes.directory)
        self.app = CeleryDefaults("client", set_as_current=False, **self.settings)
        self.control = self.app.control

    def worker(self, program, name, *flags, wait=True):
        quick = ["--without-mingle"] if program == "celery" and "mingle" not in name else []
        arguments = ["-A", "controlled", "worker", "-l", "INFO", "-c", "1", "-n", name, *quick, *flags]
        process = self.processes.start(program, *arguments)
        if wait:
            process.wait_for_log(f"{name} ready")
        if program == "celery":  # which says so before it has subscribed
            until(lambda: self.control.ping([name], timeout=0.2), PATIENCE)
        return process

    def inspect(self, name="one@test"):
        return self.control.inspect([name], timeout=PATIENCE)

    def ask(self, command, *arguments, **options):
        """Return what `one@test` answers to a method of `inspect`."""
        return getattr(self.inspect(), command)(*arguments, **options)["one@test"]

    def tell(self, command, *arguments, **options):
        """Return what `one@test` answers to a method of `control`."""
        method = getattr(self.control, command)
        (reply,) = method(*arguments, destination=["one@test"], reply=True, timeout=PATIENCE, **options)
        return reply["one@test"]

    def send(self, task, *args, **options):
        return self.app.send_task(f"controlled.{task}", args, **options)

    @contextmanager
    def holding(self, task="hold", **options):
        """Run a task until the block ends."""
        gate = self.processes.directory / new_id()
        result = self.send(task, gate.name, **options)
        try:
            until(gate.with_suffix(".waiting").exists, PATIENCE)
            yield result
        finally:
            gate.touch()


@contextmanager
def shared_site(redis_server, tmp_path_factory, program):
    url = redis_server.fresh_url()
    with Processes(tmp_path_factory.mktemp(program)) as processes:
        site = Site(processes, url)
        with site.app:
            site.program, site.process = program, site.worker(program, "one@test")
            yield site
    redis_server.discard(url)


@pytest.fixture(scope="module", params=["celery", "potatoq"])
def either(request, redis_server, tmp_path_factory):
    """A worker named `one@test`, of each kind in turn."""
    with shared_site(redis_server, tmp_path_factory, request.param) as site:
        yield site


@pytest.fixture(scope="module")
def ours(redis_server, tmp_path_factory):
    with shared_site(redis_server, tmp_path_factory, "potatoq") as site:
        yield site


@pytest.fixture
def site(processes, redis_url):
    """No worker yet."""
    site = Site(processes, redis_url)
    with site.app:
        yield site
