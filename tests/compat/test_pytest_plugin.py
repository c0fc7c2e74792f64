"""A project's own Celery tests run unchanged under the alias."""

TESTS = """
import celery
import pytest
from celery import chord, current_app, shared_task
from celery.contrib.testing.app import TestApp, setup_default_app
from celery.contrib.testing.manager import Manager, Sentinel
from celery.contrib.testing.worker import start_worker


@shared_task
def total(numbers):
    return sum(numbers)


@pytest.fixture(scope="session")
def celery_config():
    return {"task_default_queue": "from-config"}


def test_a_worker_runs_a_task_that_the_test_defines(celery_app, celery_worker):
    assert celery.Celery.__module__.startswith("potatoq")

    @celery_app.task
    def double(x):
        return 2 * x

    celery_worker.reload()
    assert chord([double.s(1), double.s(2)], total.s())().get(timeout=30) == 6


@pytest.mark.celery(task_default_queue="from-marker")
def test_the_marker_overrides_the_config(celery_app, celery_config):
    assert celery_app.conf.task_default_queue == "from-marker" != celery_config["task_default_queue"]


def test_the_trap_exposes_the_current_app_and_is_removed():
    with setup_default_app(TestApp(), use_trap=True), pytest.raises(RuntimeError, match="current_app"):
        current_app.conf
    assert current_app.conf.timezone in (None, "UTC")


def test_a_worker_serves_the_given_queue_and_names_what_it_ignores(celery_app, caplog):
    with start_worker(celery_app, pool="prefork", queues="other"):
        assert Manager(celery_app).join(total.apply_async(([1, 2],), queue="other"), timeout=30) == [3]
    assert "no effect: {'pool': 'prefork'}" in caplog.text


def test_the_manager_gives_up_on_a_result_that_never_comes(celery_app):
    manager, missing = Manager(celery_app), celery_app.AsyncResult("never-sent")
    with pytest.raises(AssertionError, match="never-sent"):
        manager.join(missing, timeout=0.01, max_retries=2)
    with pytest.raises(Sentinel):
        manager.assert_result_tasks_in_progress_or_completed([missing], max_retries=1)


def test_the_sessions_worker_runs_shared_tasks(celery_session_worker):
    assert total.delay([1, 2, 3]).get(timeout=30) == 6
"""


def test_the_fixtures_and_helpers_work(processes):
    processes.write("conftest.py", 'pytest_plugins = ["celery.contrib.pytest"]')
    processes.write("test_project.py", TESTS)
    assert "6 passed" in processes.run("potatoq", "run", "--", "python", "-m", "pytest", "-q").stdout
