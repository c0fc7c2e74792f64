"""`adelay`, `aapply_async` and `aget` leave their event loop free."""

import asyncio
import threading

import pytest
from kombu.exceptions import DecodeError

from potatoq import Potatoq, chord, group, signals, states
from potatoq.exceptions import PublishError, ResultsDisabled, TimeoutError
from potatoq.result.guards import denied_join_result
from potatoq.utils import off_loop
from potatoq.worker.embedded import EmbeddedWorker
from tests.support.wait import until


def make_app(url, **settings):
    app = Potatoq("callers", broker=url, set_as_current=False, task_ignore_result=False, **settings)
    app.task(name="divide", shared=False)(lambda dividend, divisor: dividend / divisor)
    app.task(name="total", shared=False)(lambda numbers: sum(numbers))
    return app


@pytest.fixture
def app(redis_url):
    with make_app(redis_url) as app:
        yield app


def threads(prefix):
    return [thread for thread in threading.enumerate() if thread.name.startswith(prefix)]


@pytest.mark.parametrize("broker", ["redis", "postgres", "memory"])
def test_tasks_and_workflows_are_sent_and_awaited(broker, request):
    app = make_app("memory://callers" if broker == "memory" else request.getfixturevalue(f"{broker}_url"))
    divide, total = app.tasks["divide"], app.tasks["total"]

    async def main():
        sent = [
            await divide.adelay(6, divisor=3),
            await divide.aapply_async((8, 2), countdown=0.01),
            await group(divide.s(n, 1) for n in (1, 2)).adelay(),
            await chord([divide.s(1, 1), divide.s(2, 1)], total.s()).aapply_async(),
        ]
        assert [await result.aget(timeout=30) for result in sent] == [2, 4, [1, 2], 3]
        for failing in divide.s(1, 0), divide.s(1, 0) | divide.s(1), divide.s(1, 1) | divide.s(0):
            with pytest.raises(ZeroDivisionError):
                await (await failing.adelay()).aget(timeout=30)
        assert isinstance(await (await divide.adelay(1, 0)).aget(30, propagate=False), ZeroDivisionError)
        never_ending = divide.s(1, 1).set(queue="unserved")
        with pytest.raises(ZeroDivisionError):
            await (await group(never_ending, divide.s(1, 0)).adelay()).aget(timeout=30)

    with app, EmbeddedWorker(app):
        asyncio.run(main())


def test_the_loop_runs_on_while_the_server_is_frozen(own_redis):
    app = make_app(own_redis.url(), task_publish_timeout=60)
    app.backend.store_result("done", 7, states.SUCCESS)

    async def main():
        own_redis.freeze()
        calls = asyncio.gather(app.tasks["total"].adelay([1]), app.AsyncResult("done").aget())
        with pytest.raises(TimeoutError):
            await app.AsyncResult("other").aget(timeout=0.1)
        assert not calls.done()
        own_redis.thaw()  # only a loop that is free gets here
        return await calls

    sent, value = asyncio.run(main())
    assert (sent.state, value) == ("QUEUED", 7)


def test_thousands_wait_on_one_thread(app):
    ids = [f"task-{number}" for number in range(3000)]

    async def main():
        before = set(threading.enumerate())
        waiting = [asyncio.create_task(app.AsyncResult(task_id).aget(timeout=120)) for task_id in ids]
        await asyncio.sleep(0)  # each has started now
        assert [thread.name for thread in set(threading.enumerate()) - before] == ["potatoq-results"]
        waiting.pop().cancel()
        await asyncio.to_thread(lambda: [app.backend.mark_as_done(task_id, task_id) for task_id in ids[:-1]])
        return await asyncio.gather(*waiting)

    assert asyncio.run(main()) == ids[:-1]
    until(lambda: not threads("potatoq-results"))


def test_a_wait_outlasts_an_outage(redis_proxy, app):
    behind_proxy = make_app(redis_proxy.url)
    failures, read = [], behind_proxy.backend.read_records

    def noting_failures(task_ids):
        try:
            return read(task_ids)
        except Exception as error:
            failures.append(error)
            raise

    behind_proxy.backend.read_records = noting_failures

    async def main():
        redis_proxy.refuse()
        waiting = asyncio.create_task(behind_proxy.AsyncResult("late").aget(timeout=60))
        await asyncio.to_thread(until, lambda: failures)
        app.backend.mark_as_done("late", 1)
        redis_proxy.heal()
        return await waiting

    assert asyncio.run(main()) == 1


def test_an_unreadable_record_fails_only_its_own_waiter(app, redis_client):
    async def main():
        waits = [app.AsyncResult(task_id).aget(timeout=30) for task_id in ("torn", "whole")]
        return await asyncio.gather(*waits, return_exceptions=True)

    redis_client.set("celery-task-meta-torn", b"{")
    app.backend.mark_as_done("whole", 1)
    torn, whole = asyncio.run(main())
    assert (type(torn), whole) == (DecodeError, 1)


def test_calls_that_queue_up_in_an_outage_do_not_each_wait_out_the_deadline(redis_proxy):
    app, tried = make_app(redis_proxy.url, task_publish_timeout=0.3), []

    def note(**_):
        tried.append(1)

    async def main():
        calls = [app.tasks["total"].adelay([]) for _ in range(500)]
        return await asyncio.gather(*calls, return_exceptions=True)

    signals.before_task_publish.connect(note, sender="total")
    redis_proxy.refuse()
    assert {type(outcome) for outcome in asyncio.run(main())} == {PublishError}
    assert len(tried) <= 4 * off_loop.THREADS
    redis_proxy.heal()
    assert asyncio.run(app.tasks["total"].adelay([])).state == "QUEUED"


def test_they_refuse_what_their_blocking_twins_refuse(app):
    divide = app.tasks["divide"]
    with pytest.raises(TypeError, match="divisor"):
        asyncio.run(divide.adelay(1))
    with pytest.raises(ResultsDisabled):
        asyncio.run(divide.apply_async((1, 1), ignore_result=True).aget())
    with pytest.raises(TimeoutError):
        asyncio.run(divide.delay(1, 1).aget(timeout=0))
    with denied_join_result(), pytest.raises(RuntimeError, match="within a task"):
        asyncio.run(divide.delay(1, 1).aget())


def test_an_eager_result_is_awaited_too(app):
    app.conf.task_always_eager = True
    assert asyncio.run(asyncio.run(app.tasks["divide"].adelay(4, 2)).aget()) == 2
