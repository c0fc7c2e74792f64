"""A real Django project, written for Celery, on real workers and PostgreSQL."""

import json
from urllib.parse import urlsplit

import pytest

FILES = {
    "proj/__init__.py": "from .celery import app as celery_app",
    "proj/celery.py": """
        import os
        from celery import Celery

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "proj.settings")
        app = Celery("proj")
        app.config_from_object("django.conf:settings", namespace="CELERY")
        app.autodiscover_tasks()
    """,
    "proj/settings.py": """
        import json, os

        INSTALLED_APPS = ["shop"]
        DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
        DATABASES = {"default": json.loads(os.environ["DATABASE"])}
        CELERY_BROKER_URL = CELERY_RESULT_BACKEND = os.environ["REDIS"]
        CELERY_WORKER_MAX_TASKS_PER_CHILD = 15
    """,
    "shop/__init__.py": "",
    "shop/models.py": """
        from django.core import checks
        from django.db import models

        class Order(models.Model):
            pass

        @checks.register
        def complain(**_):
            return [checks.Error("The shop has no roof.")]
    """,
    "shop/tasks.py": """
        import os
        from asgiref.sync import sync_to_async
        from celery import Task, shared_task, signals
        from django.db import connection
        from shop.models import Order

        def ask(query="SELECT pg_backend_pid()"):
            with connection.cursor() as cursor:
                cursor.execute(query)
                return cursor.fetchone()[0]

        ask()  # while the app is imported

        @signals.worker_ready.connect
        @signals.worker_process_init.connect
        def query_outside_tasks(**_):
            ask()

        @shared_task
        def session():
            return os.getpid(), ask()

        @shared_task
        def break_connection():
            ask("SELECT pg_terminate_backend(pg_backend_pid())")

        class Querying(Task):
            def before_start(self, *_):
                ask()

        @shared_task(base=Querying)
        async def ask_from_a_coroutine(query):
            return await sync_to_async(ask)(query)

        @shared_task
        def count_orders():
            return Order.objects.count()
    """,
}
SETUP = "import django, proj; django.setup(); from shop.tasks import *\n"


@pytest.fixture
def project(processes, redis_url, postgres_url):
    for path, source in FILES.items():
        processes.write(path, source)
    url = urlsplit(postgres_url)
    server = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}

    def configure(**more):
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.path[1:], **server, **more}
        processes.env |= {"REDIS": redis_url, "DATABASE": json.dumps(database)}

    return configure


def in_project(processes, source):
    return processes.run("potatoq", "run", "--", "python", "-c", SETUP + source).stdout


def test_slots_never_share_a_pooled_connection(project, processes):
    project(OPTIONS={"pool": {"min_size": 1, "max_size": 2, "timeout": 20}})
    worker = processes.potatoq("-A", "proj", "worker", "-c", "4")
    source = (
        "import json; print(json.dumps([r.get(timeout=60) for r in [session.delay() for _ in range(100)]]))"
    )
    pairs = {tuple(pair) for pair in json.loads(in_project(processes, source))}
    assert len({process for process, _ in pairs}) > 4  # so some were forked after worker_ready had queried
    assert len({session for _, session in pairs}) == len(pairs)
    assert "The shop has no roof." in worker.log
    assert "Traceback" not in worker.log


def test_a_broken_connection_does_not_reach_the_next_task(project, processes):
    project(CONN_MAX_AGE=None)
    worker = processes.potatoq("-A", "proj", "--skip-checks", "worker", "-c", "1")
    source = """
results = [break_connection.delay(), session.delay()]
for result in results:
    result.get(timeout=60, propagate=False)
    print(result.state)
"""
    assert in_project(processes, source).split() == ["FAILURE", "SUCCESS"]
    assert "no roof" not in worker.log


def test_an_async_task_and_its_hooks_can_query_after_a_broken_connection(project, processes):
    project()
    processes.potatoq("-A", "proj", "--skip-checks", "worker", "-P", "asyncio")
    source = """
for query in ("SELECT pg_terminate_backend(pg_backend_pid())", "SELECT 1"):
    print(type(ask_from_a_coroutine.delay(query).get(timeout=60, propagate=False)) is int)
"""
    assert in_project(processes, source).split() == ["False", "True"]


def test_an_eager_task_leaves_the_callers_transaction_intact(project, processes):
    project()
    source = """
from django.db import transaction
from potatoq.worker.embedded import EmbeddedWorker
with connection.schema_editor() as editor:
    editor.create_model(Order)
with transaction.atomic():
    Order.objects.create()
    with EmbeddedWorker(proj.celery_app):
        print(count_orders.apply().get(), count_orders.delay().get(timeout=60), Order.objects.count())
"""
    assert in_project(processes, source) == "1 0 1\n"


def test_tasks_that_a_test_runs_itself_keep_its_data_after_another_test_has_had_a_worker(project, processes):
    project()
    source = """
from django.test import TestCase
from potatoq.contrib.testing import ManualWorker
from potatoq.worker.embedded import EmbeddedWorker
with connection.schema_editor() as editor:
    editor.create_model(Order)
with EmbeddedWorker(proj.celery_app):
    TestCase.setUpClass()
Order.objects.create()
with ManualWorker(proj.celery_app) as worker:
    result = count_orders.delay()
    worker.run()
    print(result.get(), Order.objects.count())
"""
    assert in_project(processes, source) == "1 1\n"


def test_an_app_without_django_connects_nothing(processes):
    source = """
        import sys
        from potatoq import Potatoq, signals
        Potatoq(broker="memory://").loader.import_default_modules()
        print("django.db" in sys.modules, signals.worker_init.receivers, signals.task_prerun.receivers)
    """
    assert processes.python(source) == "False [] []\n"
