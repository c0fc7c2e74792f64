"""A Django project with `potatoq.contrib.django` installed."""

from pathlib import Path

import pytest

from tests.contrib.django_settings import SQLITE, postgres, run_cases, write_settings

MANAGE = ("python", "-m", "django")


@pytest.mark.parametrize(
    ("database", "broker"),
    [("postgres", "redis"), ("postgres", "same"), ("postgres", "another postgres"), ("sqlite", "same")],
)
def test_tasks_follow_the_transaction(database, broker, processes, redis_url, redis_proxy, postgres_server):
    database_url = postgres_server.fresh_url() if database == "postgres" else "sqlite:///site.db"
    broker_url = {"redis": redis_url, "same": database_url}.get(broker) or postgres_server.fresh_url()
    write_settings(
        processes,
        postgres(database_url) if database == "postgres" else SQLITE,
        POTATOQ={"broker_url": broker_url, "task_ignore_result": False, "task_lease_seconds": 17},
    )
    redis_proxy.refuse()
    cases = Path(__file__).with_name("atomic_cases.py")
    run_cases(processes, cases, SHARES_DATABASE="yes" * (broker == "same"), REFUSING_URL=redis_proxy.url)


def test_settings_that_would_surprise_are_reported_by_check_and_by_a_worker(processes):
    write_settings(
        processes,
        SQLITE | {"OPTIONS": {}},
        apps=["shop"],
        TIME_ZONE="Asia/Tokyo",
        POTATOQ={"timezone": "UTC"},
    )
    processes.write("shop/__init__.py", "import potatoq; app = potatoq.Potatoq(broker='sqlite:///site.db')")
    report = processes.run(*MANAGE, "check").stderr
    assert "(potatoq.W001) Crontabs run in UTC, but Django's TIME_ZONE is Asia/Tokyo" in report
    assert "(potatoq.W002) The POTATOQ setting has no effect" in report
    assert "(potatoq.W003) Workers write to the SQLite database 'default'" in report
    processes.potatoq("-A", "shop", "worker", "-c", "1").wait_for_log("TIME_ZONE is Asia/Tokyo")


def test_a_project_without_an_app_gets_one_from_its_settings(processes):
    write_settings(processes, TIME_ZONE="Asia/Tokyo", POTATOQ={"task_lease_secnds": 5})
    done = processes.run(*MANAGE, "check")
    assert "no issues" in done.stdout
    assert "task_lease_seconds" in done.stderr  # as the likely meaning
    mistake = processes.run(*MANAGE, "potatoq", "wrker", check=False)
    assert mistake.returncode == 2 and "Traceback" not in mistake.stderr and "wrker" in mistake.stderr


def test_a_task_that_is_based_on_celerys_django_task_waits_for_the_commit(processes):
    write_settings(processes, INSTALLED_APPS=[])
    source = """
        import potatoq
        app = potatoq.Celery(broker="memory://")
        from celery.contrib.django.task import DjangoTask
        from django.db import transaction

        with transaction.atomic():
            app.task(name="noop", base=DjangoTask)(lambda: None).delay_on_commit()
            print(app.broker.inspection.depth("celery").ready)
        print(app.broker.inspection.depth("celery").ready)
    """
    assert processes.python(source).split() == ["0", "1"]
