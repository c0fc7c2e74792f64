"""Installed applications, unmodified, each running one of its own tasks and its beat schedule, and
the test suites of two libraries.

`scripts/real-apps` runs this as `python -m tests.libraries.real_apps NAME ENVIRONMENT`.
"""

import os
import sys
import tempfile
from pathlib import Path

from tests.support.processes import Processes
from tests.support.servers import HOST, PostgresServer, RedisServer

RUN = ("potatoq", "run", "--")
PATIENCE = 1800  # for migrations

# The same tables, without replaying 400 migrations.
NAUTOBOT_CONFIG = """
class NoMigrations(dict):
    __contains__ = lambda self, app: True
    __missing__ = lambda self, app: None

MIGRATION_MODULES = NoMigrations()
"""
NAUTOBOT_JOBS = """
import time
from datetime import timedelta
from django.utils import timezone
from nautobot.extras.models import Job, JobResult, ScheduledJob
from nautobot.users.models import User

def status_of(**fields):
    ended = JobResult.objects.filter(status__in=["SUCCESS", "FAILURE"], **fields)
    while not ended.exists():
        time.sleep(0.5)
    result = ended.get()
    assert result.job_log_entries.exists() and result.user == user, vars(result)
    return result.status

user = User.objects.create(username="operator", is_superuser=True)
job = Job.objects.get(job_class_name="RefreshDynamicGroupCaches")
soon = timezone.now() + timedelta(seconds=20)
schedule = ScheduledJob.create_schedule(job, user, "soon", soon, "future", job_kwargs={})
print("sent", status_of(pk=JobResult.enqueue_job(job, user, job_kwargs={}).pk))
print("eager", status_of(pk=JobResult.enqueue_job(job, user, job_kwargs={}, synchronous=True).pk))
print("scheduled", status_of(scheduled_job=schedule))
"""


def nautobot(processes: Processes, redis: RedisServer) -> list[str]:
    """Its own command wraps Celery's, and it has a scheduler, a backend, a serializer and a bootstep."""
    server, heartbeat = (*RUN, "nautobot-server"), processes.directory / "heartbeat"
    with PostgresServer("fsync=off") as postgres:
        settings = {
            "ROOT": processes.directory,
            "DB_HOST": HOST,
            "DB_PORT": postgres.port,
            "DB_NAME": "postgres",
            "DB_USER": "postgres",
            "REDIS_HOST": HOST,
            "REDIS_PORT": redis.port,
            "INSTALLATION_METRICS_ENABLED": False,
            "CELERY_HEALTH_PROBES_AS_FILES": True,
            "CELERY_WORKER_HEARTBEAT_FILE": heartbeat,
            "CELERY_WORKER_READINESS_FILE": processes.directory / "ready",
            "CELERY_BEAT_HEARTBEAT_FILE": processes.directory / "beat-heartbeat",
        }
        processes.env |= {f"NAUTOBOT_{name}": str(value) for name, value in settings.items()}
        processes.run(*server, "init", "--disable-installation-metrics")
        with (processes.directory / "nautobot_config.py").open("a") as config:
            config.write(NAUTOBOT_CONFIG)
        processes.run(*server, "migrate", "--run-syncdb", timeout=PATIENCE)
        worker = processes.start(*server, "celery", "worker", "-l", "INFO", "-c", "1")
        beat = processes.start(*server, "celery", "beat", "-l", "INFO")
        worker.wait_for_log(r"celery@\S+ ready", 300)
        beat.wait_for_log("Leading", 300)
        said = processes.run(*server, "shell", "-c", f"exec({NAUTOBOT_JOBS!r}, {{}})", timeout=300).stdout
        assert said.splitlines()[-3:] == ["sent SUCCESS", "eager SUCCESS", "scheduled SUCCESS"], said
        assert heartbeat.exists()
        assert [worker.stop(), beat.stop()] == [0, 0]
        assert not heartbeat.exists()
    return [worker.log, beat.log]


SUPERSET_CONFIG = """
import os
from superset.config import CeleryConfig

class CELERY_CONFIG(CeleryConfig):
    broker_url = os.environ["BROKER"]

SECRET_KEY = "only for this test, and long enough to be accepted"
FEATURE_FLAGS = {"ALERT_REPORTS": True}
"""
SUPERSET_TASK = """
from superset.tasks.celery_app import app

result = app.send_task("reports.prune_log")
result.get(120)
print(result.state)
"""


def superset(processes: Processes, redis: RedisServer) -> list[str]:
    """Flask, with its default db+sqlite result backend."""
    config = processes.write("superset_config.py", SUPERSET_CONFIG)
    processes.env |= {
        "BROKER": redis.url(0),
        "SUPERSET_HOME": str(processes.directory),
        "SUPERSET_CONFIG_PATH": str(config),
    }
    processes.run(*RUN, "superset", "db", "upgrade", timeout=PATIENCE)
    app = "--app=superset.tasks.celery_app:app"
    worker = processes.potatoq(app, "worker", "--pool=prefork", "-O", "fair", "-c", "1", "-l", "INFO")
    beat = processes.potatoq(app, "beat", "-l", "INFO")
    worker.wait_for_log(r"celery@\S+ ready", 300)
    assert processes.run(*RUN, "python", "-c", SUPERSET_TASK, timeout=300).stdout.endswith("SUCCESS\n")
    worker.wait_for_log(r"Task reports\.scheduler\[\S+\] succeeded", 300)
    assert [worker.stop(), beat.stop()] == [0, 0]
    return [worker.log, beat.log]


SUITE_SETTINGS = """
from t.proj.settings import *

server = dict(HOST={host!r}, PORT={port}, NAME="postgres", USER="postgres")
server["ENGINE"] = "django.db.backends.postgresql"
mirror = dict(server, TEST=dict(MIRROR="default"))
read_only = dict(mirror, OPTIONS=dict(options="-c default_transaction_read_only=on"))
DATABASES = {{"default": server, "secondary": mirror, "read-only": read_only}}
"""


def run_suite(processes: Processes, source: Path, *flags: str) -> list[str]:
    rows = [line.split("\t") for line in Path(__file__).with_name("excluded.tsv").read_text().splitlines()]
    excluded = [f"--deselect={test}" for package, test, _ in rows if source.name.startswith(package)]
    suite = processes.start(*RUN, "python", "-m", "pytest", "-q", "t/unit", *excluded, *flags, cwd=source)
    assert suite.wait(PATIENCE) == 0
    print(suite.log.splitlines()[-1])
    return []


def django_celery_beat(processes: Processes, redis: RedisServer) -> list[str]:
    processes.env["CELERY_BROKER_URL"] = redis.url(0)
    return run_suite(processes, _source(processes, "django_celery_beat"))


def django_celery_results(processes: Processes, redis: RedisServer) -> list[str]:
    """Some of its tests need databases that mirror each other, which SQLite's do not."""
    with PostgresServer("fsync=off") as postgres:
        processes.write("on_postgres.py", SUITE_SETTINGS.format(host=HOST, port=postgres.port))
        processes.env["PYTHONPATH"] += f"{os.pathsep}{processes.directory}"
        processes.env["CELERY_BROKER_URL"] = redis.url(0)
        source = _source(processes, "django_celery_results")
        return run_suite(processes, source, "--ds=on_postgres", "-p", "tests.libraries.suite_plugin")


def _source(processes: Processes, package: str) -> Path:
    return next(Path(processes.env["VIRTUAL_ENV"]).glob(f"{package}-*/setup.cfg")).parent


CHECKS = {check.__name__: check for check in (nautobot, superset, django_celery_beat, django_celery_results)}


def main(name: str, environment: str) -> None:
    path = f"{Path(environment).absolute() / 'bin'}{os.pathsep}{os.environ['PATH']}"
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer() as redis,
        Processes(Path(directory), {"PATH": path, "VIRTUAL_ENV": environment}) as processes,
    ):
        try:
            logs = CHECKS[name.replace("-", "_")](processes, redis)
            assert not any("Traceback" in log for log in logs)
        except BaseException:
            print(processes.logs())
            raise
    print(f"{name}: passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
