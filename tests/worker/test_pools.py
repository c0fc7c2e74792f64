"""What holds on every pool: hooks, time limits, revokes and async tasks."""

import pytest

from potatoq import Potatoq, Task
from potatoq.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded
from tests.support.processes import Processes
from tests.worker.cluster import Cluster


@pytest.fixture(scope="module", params=["prefork", "solo", "threads", "gevent", "asyncio"])
def cluster(request, tmp_path_factory, redis_server):
    with (
        Processes(tmp_path_factory.mktemp(request.param)) as processes,
        Cluster(processes, redis_server.fresh_url()) as cluster,
    ):
        cluster.flags = ["-P", request.param]
        cluster.worker(slots=1 if request.param == "prefork" else 4)
        yield cluster


def test_a_plain_task_runs_with_its_hooks(cluster):
    assert cluster.send("act", "plain", "fine").get(30) == "fine"
    assert cluster.story("plain")[-4:] == ["on_success", "task_success", "after_return", "task_postrun"]


def test_async_tasks_see_their_request_and_share_one_loop(cluster):
    cluster.open("open")
    for key in ("open#1", "open#2"):
        result = cluster.send("awaits", key)
        assert result.get(30) == result.id
    assert cluster.notes("start", "open#1")[0].detail == cluster.notes("start", "open#2")[0].detail
    assert cluster.story("open#1")[-5:-3] == ["finish", "on_success"]


def test_an_async_task_is_retried_automatically_and_can_await_another(cluster):
    cluster.open("again")
    cluster.send("stumbles", "again", "once").get(30)
    assert len(cluster.notes("on_retry", "again")) == len(cluster.notes("finish", "again")) == 1


def test_a_coroutine_is_awaited_behind_a_decorator_and_as_a_hook_an_errback_or_a_map(cluster):
    assert cluster.send("hidden", "value").get(30) == "value"
    assert cluster.dead_letter(cluster.send("wrapped", "wrapped")).error_type == "KeyError"
    assert cluster.story("wrapped") == ["on_retry"]
    cluster.send("fails_with_an_async_errback", "errback")
    cluster.wait("errback", "errback")
    items = {"task": {"task": "jobs.hidden"}, "it": [1, 2]}
    assert cluster.client.send_task("celery.map", kwargs=items).get(30) == [1, 2]


@pytest.mark.parametrize(("how", "name"), [("cancelled", "CancelledError"), ("timeout", "TimeoutError")])
def test_an_async_tasks_own_cancellation_or_timeout_is_an_ordinary_failure(cluster, how, name):
    letter = cluster.dead_letter(cluster.send("stumbles", how, how))
    assert (letter.reason, letter.error_type, len(cluster.notes("start", how))) == ("failed", name, 1)


def test_a_soft_limit_raises_in_a_plain_task_and_cancels_an_async_one(cluster):
    assert cluster.send("polite", "soft", soft_time_limit=0.5).get(30) == "tidied up"
    with pytest.raises(SoftTimeLimitExceeded):
        cluster.send("awaits", "async-soft", soft_time_limit=1).get(30)
    assert cluster.notes("unwound", "async-soft")[0].detail == "CancelledError"


def test_a_hard_limit_stops_even_a_task_that_never_yields(cluster):
    for task, *arguments in ((cluster.waiting_task, "hard"), ("hog", "hog", 600)):
        with pytest.raises(TimeLimitExceeded):
            cluster.send(task, *arguments, time_limit=0.3).get(30)


def test_a_revoke_terminates_a_running_task(cluster):
    result, _ = cluster.begin(cluster.waiting_task, "revoked")
    cluster.client.control.revoke(result.id, terminate=True)
    with pytest.raises(TaskRevokedError):
        result.get(30)
    cluster.wait("task_revoked", "revoked")
    assert cluster.send("quick", "next").get(30) == "next"


def test_async_tasks_run_eagerly_as_functions_and_as_classes():
    app = Potatoq("eager", broker="memory://", set_as_current=False)

    class Double(Task):
        name = "double"

        async def run(self, number):
            return 2 * number

    double = app.register_task(Double())

    @app.task(shared=False)
    async def quadruple(number):
        return await double(await double(number))

    assert (double.apply((2,)).get(), quadruple.apply((2,)).get()) == (4, 8)
