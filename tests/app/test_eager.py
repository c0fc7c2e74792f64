from __future__ import annotations

from typing import TYPE_CHECKING

import pytest
from kombu.exceptions import EncodeError
from pydantic import BaseModel, ValidationError

from tests.app.messages import request_for, sent
from tests.support.marks import compares_with_newest_celery

if TYPE_CHECKING:
    from decimal import Decimal

ORDER_OF_EVENTS = """
    from {package} import Celery, Task, signals
    import {package}.exceptions as exceptions

    def hook(name):
        return lambda self, *args: print(name, self.request.retries, type(args[0]).__name__)

    hooks = ("before_start", "on_success", "on_retry", "on_failure", "after_return")
    base = type("Base", (Task,), {{name: hook(name) for name in hooks}})
    app = Celery("proj", broker="memory://", task_cls=base)
    app.conf.task_always_eager = True
    for name in ("task_prerun", "task_postrun", "task_success", "task_retry", "task_failure"):
        show = lambda name=name, **named: print(name, sorted(named), named.get("state"))
        getattr(signals, name).connect(show, weak=False)

    @app.task(bind=True)
    def task(self, ending):
        print("body", self.request.is_eager, self.request.headers)
        if ending == "retry" and not self.request.retries:
            self.retry(exc=KeyError())
        if ending in ("fail", "ignore", "reject"):
            raise {{"fail": ValueError, "ignore": exceptions.Ignore, "reject": exceptions.Reject}}[ending]()

    for ending in ("succeed", "retry", "fail", "ignore", "reject"):
        print(task.apply_async((ending,), headers={{"a": 1}}).state)
"""


@compares_with_newest_celery
def test_hooks_and_signals_come_in_the_order_of_celery(processes):
    theirs = processes.python(ORDER_OF_EVENTS.format(package="celery"))
    assert "on_retry 0 KeyError" in theirs
    assert processes.python(ORDER_OF_EVENTS.format(package="potatoq")) == theirs


def test_eager_arguments_pass_through_the_serializer(app, celery):
    celery.conf.task_always_eager = True
    ours, theirs = app.task(lambda x: x, name="ours"), celery.task(lambda x: x, name="theirs")
    assert ours.apply([(1, 2)]).get() == theirs.delay((1, 2)).get() == [1, 2]
    with pytest.raises(EncodeError):
        theirs.delay(object())
    assert theirs.apply([int]).get() is int  # tests written for Celery pass mocks this way


def test_a_failure_is_a_result_unless_it_propagates(app):
    task = app.task(lambda: 1 / 0)
    result = task.apply()
    assert result.failed() and "ZeroDivisionError" in result.traceback
    app.conf.task_eager_propagates = True
    with pytest.raises(ZeroDivisionError):
        task.apply()


def test_retries_run_at_once_even_when_exceptions_propagate(app):
    app.conf.update(task_always_eager=True, task_eager_propagates=True)
    ids = []

    @app.task(bind=True, autoretry_for=(KeyError,), default_retry_delay=3600)
    def task(self):
        ids.append(self.request.id)
        raise KeyError

    with pytest.raises(KeyError):
        task.apply_async(task_id="7")
    assert ids == ["7"] * 4


def test_links_and_errbacks_run(app):
    app.conf.task_always_eager = True
    seen = []
    note = app.task(lambda value: seen.append(value), name="note")
    invert = app.task(lambda x: 1 / x, name="invert")
    for x in (2, 0):
        invert.apply_async((x,), link=note.s(), link_error=note.si("failed"))
    assert seen == [0.5, "failed"]


def test_an_eager_task_may_not_wait_for_another(app):
    app.conf.task_always_eager = True
    inner = app.task(lambda: 1, name="inner")
    with pytest.raises(RuntimeError, match="Never call"):
        app.task(lambda: inner.delay().get(), name="outer").delay().get()


def test_progress_is_stored_and_the_eager_result_only_on_request(app):
    def work(self):
        self.update_state(state="PROGRESS", meta={"done": 1})
        return 2

    for store, expected in [(False, {"done": 1}), (True, 2)]:
        task = app.task(work, name=str(store), bind=True, ignore_result=False, store_eager_result=store)
        assert app.AsyncResult(task.apply().id).info == expected


class Order(BaseModel):
    number: int


def test_pydantic_models_are_dumped_and_validated(app):
    @app.task(bind=True, pydantic=True)
    def following(self, order: Order, other: Order | None = None, price: Decimal | None = None) -> Order:
        return Order(number=order.number + (other.number if other else 1))

    assert request_for(app, sent(following, (Order(number=1),))).args == [{"number": 1}]
    assert following.apply(({"number": "1"}, None)).get() == {"number": 2}
    assert following.apply((Order(number=1),), {"other": {"number": 5}}).get() == {"number": 6}
    with pytest.raises(ValidationError):
        following.apply(({"number": "one"},)).get()


@pytest.mark.parametrize("hook", ["on_success", "after_return"])
def test_a_hook_that_raises_reaches_the_caller(app, hook):
    task = app.task(lambda: None, **{hook: lambda *_: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        task.apply()
