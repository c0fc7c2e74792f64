"""The pytest side of runner.py.

It takes the in-process worker out of the suite, selects the tests, limits their
time and reports them to the runner. Redis database 1 carries that traffic.
"""

import json
import os
import signal
from pathlib import Path

import celery
import celery.contrib.pytest as celery_fixtures
import pytest
import redis

ROOT = Path(__file__).parent
PREFIX = "t/integration/"
WORKER_LOG = ROOT / "worker.log"


@pytest.fixture(scope="session")
def celery_session_worker():
    """Stand in for the in-process worker: the real one is already running."""


# The suite's conftest imports this fixture by name, and a conftest outranks any
# plugin, so the fixture has to be replaced where it comes from.
celery_fixtures.celery_session_worker = celery_session_worker


def pytest_configure(config):
    if not config.pluginmanager.is_registered(celery_fixtures):
        config.pluginmanager.register(celery_fixtures)
    config.pluginmanager.register(ExternalWorker())


def short_id(node):
    return node.nodeid.removeprefix(PREFIX)


class ExternalWorker:
    def __init__(self):
        host, port = os.environ["REDIS_HOST"], int(os.environ["REDIS_PORT"])
        self.channel = redis.Redis(host, port, db=1, socket_timeout=None)
        self.plan = json.loads(self.channel.get("plan"))
        self.seen, self.broken_files = set(), set()
        self.limit, self.failure, self.log_offset = 0, None, 0

    def tell(self, kind, data):
        """Send the runner an event, and wait until it lets us go on."""
        self.channel.rpush("events", json.dumps([kind, data]))
        return float(self.channel.blpop("replies")[1])

    def wanted(self, test):
        if self.plan["tests"] is not None:
            return test in self.plan["tests"]
        rows = self.plan["excluded"]
        return not any(test == r or test.startswith((f"{r}::", f"{r}[")) for r in rows)

    def pytest_report_header(self):
        version = getattr(celery, "__version__", "?")
        return f"client: {celery.__name__} {version} from {celery.__file__}"

    def pytest_ignore_collect(self, collection_path):
        """Don't even import a file that has nothing for us."""
        name, tests = collection_path.name, self.plan["tests"]
        if not name.startswith("test_"):
            return None
        if tests is None:
            return not self.wanted(name)
        return not any(test.startswith(f"{name}::") for test in tests)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.broken_files.add(short_id(report).partition("::")[0])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        self.seen = {short_id(item) for item in items}
        unwanted = [item for item in items if not self.wanted(short_id(item))]
        config.hook.pytest_deselected(items=unwanted)
        items[:] = [item for item in items if item not in unwanted]
        # These list all that waits, and a test of canvas leaves a retry waiting for minutes.
        items.sort(key=lambda item: item.path.name != "test_inspect.py")

    def pytest_collection_finish(self, session):
        missing = [test for test in self.plan["tests"] or () if test not in self.seen]
        if session.config.args_source == pytest.Config.ArgsSource.ARGS:
            # Paths were given, so most tests are absent on purpose.
            missing = [t for t in missing if t.partition("::")[0] in self.broken_files]
        selected = [short_id(item) for item in session.items]
        self.tell("collected", {"selected": selected, "missing": missing})

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        if hasattr(item.module, "NODENAME"):  # or it would be named after our pid
            item.module.NODENAME = self.plan["nodename"]
        self.failure, self.log_offset = "did not run", WORKER_LOG.stat().st_size
        self.limit = self.tell("start", short_id(item))
        result = yield
        self.tell("finish", self.failure)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        def expire(*_):
            pytest.fail(f"over the time limit of {self.limit:.0f} s")

        # The alarm repeats, since a subtests block swallows it and carries on.
        self.failure = None
        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, self.limit, 0.5)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item):
        # The runner waits for the worker to go idle, without the second that
        # this fixture spends after every test on replies from other workers.
        if manager := (item.funcargs or {}).get("manager"):
            manager.wait_until_idle = lambda: None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report):
        if report.passed or self.failure not in (None, "did not run"):
            return
        if hasattr(report, "wasxfail"):
            reason = f"xfail: {report.wasxfail}"
        elif report.skipped:
            reason = report.longrepr[2]
        else:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = crash.message if crash else str(report.longrepr)
            with WORKER_LOG.open("rb") as log:
                log.seek(self.log_offset)
                lines = log.read().decode(errors="replace").splitlines()
            report.sections.append(("worker log", "\n".join(lines[-40:])))
        self.failure = reason.strip().partition("\n")[0][:150] or report.outcome
