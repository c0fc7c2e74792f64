"""What holds inside `atomic()` with any broker. test_django.py runs this with each pairing."""

import os

import django
import pytest
from django.conf import settings
from django.db import IntegrityError, connection, connections, transaction
from django.test import TestCase, override_settings

from potatoq import chain, chord, current, group, shared_task
from potatoq.exceptions import ImproperlyConfigured, PublishError
from potatoq.worker.embedded import EmbeddedWorker

django.setup()
app = current.app()
SHARES_DATABASE = bool(os.environ["SHARES_DATABASE"])


class Abort(Exception):
    pass


@shared_task
def echo(value=None):
    return value


@shared_task(enqueue_on_commit=False)
def urgent():
    pass


@shared_task(unique_for=600)
def once():
    pass


@shared_task
def count_orders(*_):
    return execute("SELECT count(*) FROM orders")


@shared_task(bind=True)
def retry_inside_atomic(self):
    with transaction.atomic():
        if not self.request.retries:
            raise self.retry(countdown=0)
        return echo.delay("child").id


def execute(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def ready():
    return app.broker.inspection.depth("celery").ready


def sent_values():
    messages = map(app.broker.decode, app.broker.inspection.ready("celery", 100))
    return [app.codec.loads(each.body, each.content_type, each.content_encoding)[0][0] for each in messages]


@pytest.fixture(autouse=True)
def _empty():
    execute("DROP TABLE IF EXISTS orders")
    execute("CREATE TABLE orders (id INTEGER PRIMARY KEY)")
    app.broker.inspection.purge("celery")


SENDERS = {
    "delay": (1, lambda: count_orders.delay()),
    "delay_on_commit": (1, lambda: count_orders.delay_on_commit()),
    "apply_async_on_commit": (1, lambda: count_orders.apply_async_on_commit(priority=1)),
    "send_task": (1, lambda: app.send_task(count_orders.name)),
    "chain": (1, lambda: chain(count_orders.s(), echo.s()).delay()),
    "group": (2, lambda: group(count_orders.s(), count_orders.s()).delay()),
    "chord": (2, lambda: chord([echo.s(), echo.s()], count_orders.s()).delay()),
}


@pytest.mark.parametrize("way", SENDERS)
def test_a_rollback_sends_nothing_and_a_commit_sends_all(way):
    messages, send = SENDERS[way]
    with pytest.raises(Abort), transaction.atomic():
        send()
        raise Abort
    with transaction.atomic():
        result = send()
        assert result.id and ready() == 0
        with pytest.raises(RuntimeError, match="cannot start until the transaction"):
            result.get(timeout=1)
    assert ready() == messages


def test_a_worker_sees_what_was_written_after_the_call():
    with EmbeddedWorker(app):
        with transaction.atomic():
            results = [send() for _, send in SENDERS.values()]
            execute("INSERT INTO orders VALUES (1)")
        assert [result.get(timeout=30) for result in results] == [1, 1, 1, 1, 1, [1, 1], 1]
        child = retry_inside_atomic.delay().get(timeout=30)  # its rollback does not take the retry
        assert app.AsyncResult(child).get(timeout=30) == "child"


def test_a_savepoint_takes_only_its_own_tasks_and_arguments_are_fixed_at_the_call():
    items = ["first"]
    with transaction.atomic():
        echo.delay(items)
        items.append("too late")
        with pytest.raises(Abort), transaction.atomic():
            echo.delay("undone")
            raise Abort
        echo.delay("last")
    assert sent_values() == [["first"], "last"]


def test_outside_a_transaction_a_task_is_sent_at_once():
    echo.delay()
    assert echo.delay_on_commit().state == "QUEUED"
    assert ready() == 2


def test_only_a_shared_database_has_the_task_before_any_callback_runs():
    seen = []
    with transaction.atomic():
        transaction.on_commit(lambda: seen.append(ready()))
        echo.delay()
    assert seen == [1 if SHARES_DATABASE else 0]


def test_a_call_a_task_or_a_workflow_can_opt_out():
    # On the other database, since SQLite lets nobody else write during a transaction.
    with transaction.atomic(using="other"):
        echo.apply_async(enqueue_on_commit=False)
        urgent.delay()
        group(echo.s(), echo.s()).apply_async(enqueue_on_commit=False)
        urgent.delay_on_commit()
        assert ready() == 4
    assert ready() == 5


def test_the_setting_turns_it_off(monkeypatch):
    monkeypatch.setitem(app.conf, "enqueue_on_commit", False)
    with transaction.atomic(using="other"):
        echo.delay()
        echo.delay_on_commit()
        assert ready() == 1


@pytest.mark.parametrize(("outer", "inner"), [("default", "other"), ("other", "default")])
def test_with_two_databases_open_both_must_commit(outer, inner):
    with pytest.raises(Abort), transaction.atomic(using=outer):
        with transaction.atomic(using=inner):
            echo.delay("undone")
        raise Abort
    with transaction.atomic(using=outer), transaction.atomic(using=inner):
        echo.delay("kept")
    assert sent_values() == ["kept"]


def test_a_duplicate_leaves_nobody_waiting():
    first = once.delay()
    with transaction.atomic():
        second = once.delay()
    assert ready() == 1
    assert (second.id == first.id) if SHARES_DATABASE else (second.state == "REVOKED")


def test_a_model_is_refused_at_the_call_which_rolls_back():
    from django.contrib.contenttypes.models import ContentType

    with pytest.raises(Exception, match=r"Pass obj\.pk instead of the ContentType"), transaction.atomic():
        execute("INSERT INTO orders VALUES (1)")
        echo.delay([ContentType()])
    assert count_orders() == 0


def test_a_commit_that_fails_sends_nothing():
    execute("CREATE TABLE lines (item INTEGER REFERENCES orders (id) DEFERRABLE INITIALLY DEFERRED)")
    with pytest.raises(IntegrityError), transaction.atomic():
        execute("INSERT INTO lines VALUES (404)")
        echo.delay()
    execute("DROP TABLE lines")
    assert ready() == 0


def test_a_broker_that_is_down_at_the_commit_is_reported():
    working = app.conf.broker_url
    app.conf.update(broker_url=os.environ["REFUSING_URL"], task_publish_retry=False)
    try:
        with pytest.raises(PublishError, match="has committed, but") as caught, transaction.atomic():
            execute("INSERT INTO orders VALUES (1)")
            result = echo.delay()
    finally:
        app.conf.clear()
    assert result.id in str(caught.value)
    assert (count_orders(), app.conf.broker_url) == (1, working)


def test_without_autocommit_no_task_waits_for_a_callback_that_never_comes(monkeypatch):
    monkeypatch.setitem(connections["other"].settings_dict, "AUTOCOMMIT", False)
    with pytest.raises(ImproperlyConfigured, match="AUTOCOMMIT is off"), transaction.atomic(using="other"):
        echo.delay()


def test_eager_tasks_run_at_once_but_delay_on_commit_still_waits():
    with override_settings(CELERY_TASK_ALWAYS_EAGER=True), transaction.atomic():
        assert echo.delay(1).get() == 1
        assert echo.delay_on_commit() is None
        assert len(connection.run_on_commit) == 1


def test_the_potatoq_dict_configures_the_app():
    assert app.conf.task_lease_seconds == settings.POTATOQ["task_lease_seconds"] == 17


class TestInsideDjangosTestCase(TestCase):
    databases = frozenset({"other"})

    def test_its_own_transaction_holds_nothing_back(self):
        echo.delay()
        with self.captureOnCommitCallbacks(using="other", execute=True), transaction.atomic(using="other"):
            echo.delay()
            assert ready() == 1
        assert ready() == 2
        assert connections["other"].in_atomic_block

    @pytest.fixture(autouse=True)
    def _empty(self):
        app.broker.inspection.purge("celery")
