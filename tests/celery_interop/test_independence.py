"""Potatoq needs neither Celery nor billiard, and leaves them alone where they are installed."""

import site
import sysconfig
from pathlib import Path

import pytest

PACKAGES = Path(sysconfig.get_path("purelib"))
SWAPPED_APP = """
    import json, os
    from potatoq import Celery, shared_task

    app = Celery("swapped")
    app.conf.update(json.loads(os.environ["INTEROP_SETTINGS"]))

    @shared_task
    def add(a, b):
        return a + b
"""


@pytest.fixture
def python_without_celery(processes, tmp_path):
    """An interpreter whose environment is this one, less Celery and billiard."""
    processes.run("python", "-m", "venv", "--without-pip", "bare")
    (packages,) = site.getsitepackages([str(tmp_path / "bare")])
    for entry in PACKAGES.iterdir():
        if not entry.name.startswith(("celery", "billiard")):
            Path(packages, entry.name).symlink_to(entry)
    python = str(tmp_path / "bare" / "bin" / "python")
    for name in ("celery", "billiard"):
        assert "ModuleNotFoundError" in processes.run(python, "-c", f"import {name}", check=False).stderr
    return python


def test_an_unmodified_app_runs_with_celery_uninstalled(cluster, python_without_celery):
    worker = ("-m", "potatoq", "-A", "tests.celery_interop.app", "worker", "-c", "1")
    cluster.processes.start(python_without_celery, *worker, env=cluster.env())
    producer = cluster.producer("celery")
    assert producer("describe.delay(1).get(timeout=60)")["retries"] == 1
    assert producer("type(raised(describe.delay(9))) is celery.exceptions.MaxRetriesExceededError")


def test_swapped_imports_produce_and_work_with_celery_uninstalled(cluster, python_without_celery):
    processes, env = cluster.processes, cluster.env()
    processes.write("swapped.py", SWAPPED_APP)
    processes.start(python_without_celery, "-m", "potatoq", "-A", "swapped", "worker", "-c", "1", env=env)
    call = "import swapped; print(swapped.add.delay(2, 3).get(timeout=60))"
    assert processes.run(python_without_celery, "-c", call, env=env).stdout == "5\n"


def test_a_worker_never_loads_the_installed_celery(cluster):
    # The interpreter then logs the file of every module that it loads, in the slots too.
    worker = cluster.worker("potatoq", env={"PYTHONVERBOSE": "1"})
    producer = cluster.producer("celery")
    producer("describe.apply_async([1], countdown=0.1).get(timeout=60)")
    producer("repr(raised(nap.apply_async([60], time_limit=0.3)))")
    assert worker.stop() == 0
    loaded = {name for name in ("kombu", "celery", "billiard") if f"{PACKAGES / name}/" in worker.log}
    assert loaded == {"kombu"}
