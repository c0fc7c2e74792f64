"""The backend for `django.tasks`. It needs Django 6, so scripts/django6 runs this file."""

from pathlib import Path

import pytest

from tests.contrib.django_settings import SQLITE, postgres, run_cases, write_settings

TASKS = """
    import asyncio, os
    from django.dispatch import receiver
    from django.tasks import signals, task
    from tests.support.wait import until

    @receiver([signals.task_started, signals.task_finished])
    def note(task_result, **_):
        with open("signals.txt", "a") as file:
            print(task_result.id, task_result.status, file=file)

    @task
    def add(x, y):
        return x + y

    @task
    def fail():
        raise KeyError("missing")

    @task(takes_context=True)
    def die_once(context):
        if context.attempt == 1:
            os._exit(1)
        return context.task_result.id, context.attempt

    @task
    async def nap():
        await asyncio.sleep(0)
        return ("rested",)

    @task
    def wait_for_file(name):
        until(lambda: os.path.exists(name))

    @task(backend="immediate")
    def elsewhere():
        return "here"
"""
CELERY_APP = """
    from potatoq import Celery

    app = Celery("shop")
    app.config_from_object("django.conf:settings", namespace="CELERY")
    app.autodiscover_tasks()
"""


@pytest.mark.parametrize("setup", ["postgres", "sqlite", "redis with a Celery app and naive times"])
def test_djangos_tasks_run_on_a_worker(setup, processes, redis_url, postgres_url):
    settings = {
        "postgres": {"POTATOQ": {"broker_url": postgres_url}},
        "sqlite": {"POTATOQ": {"broker_url": "sqlite:///site.db"}},
    }.get(setup) or {"CELERY_BROKER_URL": redis_url, "CELERY_RESULT_BACKEND": redis_url, "USE_TZ": False}
    backends = {
        "default": {
            "BACKEND": "potatoq.contrib.django.backend.PotatoqBackend",
            "QUEUES": ["default", "mail"],
        },
        "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
    }
    database = postgres(postgres_url) if setup == "postgres" else SQLITE
    write_settings(processes, database, apps=["shop"], TASKS=backends, TIME_ZONE="Asia/Tokyo", **settings)
    processes.write("shop/__init__.py", "" if "POTATOQ" in settings else CELERY_APP)
    processes.write("shop/tasks.py", TASKS)
    processes.start("python", "-m", "django", "potatoq", "worker", "-c", "1")
    run_cases(processes, Path(__file__).with_name("tasks_api_cases.py"))
