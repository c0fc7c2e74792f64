"""Django's Tasks API against a real worker. django6_tasks.py starts both."""

import asyncio
from datetime import timedelta
from pathlib import Path

import django
import pytest
from django.db import transaction
from django.tasks import TaskResultStatus as Status
from django.tasks import default_task_backend, signals
from django.tasks.exceptions import TaskResultDoesNotExist, TaskResultMismatch
from django.utils import timezone

from potatoq import current
from potatoq.contrib.django.backend import PotatoqBackend
from potatoq.exceptions import ImproperlyConfigured
from tests.support.wait import until

django.setup()

from shop import tasks  # noqa: E402


def reaching(result, *statuses):
    until(lambda: result.refresh() or result.status in statuses, 60)
    return result


def finished(result):
    return reaching(result, Status.SUCCESSFUL, Status.FAILED)


def test_a_result_tells_the_whole_story():
    heard = []
    signals.task_enqueued.connect(lambda task_result, **_: heard.append(task_result.id), weak=False)
    sent = tasks.add.using(priority=5).enqueue(1, y=2)
    assert (sent.status, heard) == (Status.READY, [sent.id])
    result = tasks.add.get_result(finished(sent).id)
    assert (result.return_value, result.args, result.kwargs, result.attempts) == (3, [1], {"y": 2}, 1)
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert (result.task.priority, result.backend, result.errors) == (5, "default", [])
    assert f"{sent.id} RUNNING\n{sent.id} SUCCESSFUL" in Path("signals.txt").read_text()
    with pytest.raises(TaskResultMismatch):
        tasks.fail.get_result(sent.id)
    with pytest.raises(TaskResultDoesNotExist):
        default_task_backend.get_result("unheard-of")


def test_a_failure_has_its_error_and_is_a_dead_letter():
    result = finished(tasks.fail.enqueue())
    (error,) = result.errors
    assert (result.status, error.exception_class) == (Status.FAILED, KeyError)
    assert 'raise KeyError("missing")' in error.traceback
    assert f"{result.id} FAILED" in Path("signals.txt").read_text()
    assert until(lambda: current.app().broker.dead_letters.find(result.id))[0].task == "shop.tasks.fail"


def test_a_task_whose_process_dies_runs_again_and_knows_its_attempt():
    result = finished(tasks.die_once.enqueue())
    assert (result.return_value, result.attempts) == ([result.id, 2], 2)
    assert result.started_at < result.last_attempted_at


def test_async_tasks_and_callers():
    result = finished(asyncio.run(tasks.nap.aenqueue()))
    assert asyncio.run(tasks.nap.aget_result(result.id)).return_value == ["rested"]


def test_higher_priorities_start_first():
    reaching(tasks.wait_for_file.enqueue("gate"), Status.RUNNING)
    results = [tasks.add.using(priority=priority).enqueue(priority, 0) for priority in (-100, 0, 100, 7)]
    Path("gate").touch()
    in_order = sorted(map(finished, results), key=lambda result: result.started_at)
    assert [result.return_value for result in in_order] == [100, 7, 0, -100]


def test_a_task_that_ends_while_it_is_read_is_not_done_without_a_start(monkeypatch):
    reaching(tasks.wait_for_file.enqueue("second gate"), Status.RUNNING)
    result, backend = tasks.add.enqueue(1, 1), current.app().backend
    read = backend.get_task_meta

    def read_and_let_it_end(task_id):
        record = read(task_id)
        Path("second gate").touch()
        until(lambda: backend.read_records([result.id])[0]["status"] == "SUCCESS", 60)
        return record

    monkeypatch.setattr(backend, "get_task_meta", read_and_let_it_end)
    result.refresh()
    assert result.started_at


def test_run_after_and_queues():
    moment = timezone.now() + timedelta(seconds=1)
    result = finished(tasks.add.using(run_after=moment, queue_name="mail").enqueue(1, 1))
    assert result.started_at >= moment
    assert "mail" in current.app().broker.inspection.queues()


def test_a_task_that_was_defined_for_another_backend():
    assert finished(tasks.elsewhere.using(backend="default").enqueue()).return_value == "here"


def test_a_task_follows_its_transaction():
    with transaction.atomic():
        undone = tasks.add.enqueue(1, 1)
        transaction.set_rollback(True)
    with transaction.atomic():
        kept = tasks.add.enqueue(2, 2)
        kept.refresh()
        assert kept.status == Status.READY
    assert finished(kept).return_value == 4
    assert undone.id not in Path("signals.txt").read_text()


def test_options_are_refused():
    with pytest.raises(ImproperlyConfigured, match="in POTATOQ"):
        PotatoqBackend("default", {"OPTIONS": {"broker_url": "memory://"}})
