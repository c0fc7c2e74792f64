import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from potatoq import exceptions
from potatoq.backends import waiting
from potatoq.result import ResultSet
from tests.support.apps import CeleryDefaults
from tests.support.wait import until

# With so long an interval, only a notice or a reconnect can end a wait in time.
BY_NOTICE = {"timeout": 60, "interval": 600}


@pytest.fixture
def threads():
    with ThreadPoolExecutor(20) as pool:
        yield pool


def await_subscribers(client, task_ids):
    channels = [f"celery-task-meta-{task_id}" for task_id in task_ids]
    until(lambda: all(count for _, count in client.pubsub_numsub(*channels)))


def test_each_thread_gets_its_own_result_and_leaves_no_subscription(redis_url, redis_client, threads):
    app = CeleryDefaults(backend=redis_url)
    waits = [threads.submit(app.AsyncResult(f"t{n}").get, **BY_NOTICE) for n in range(20)]
    await_subscribers(redis_client, [f"t{n}" for n in range(20)])
    for n in reversed(range(20)):
        app.backend.mark_as_done(f"t{n}", n)
    assert [wait.result(30) for wait in waits] == list(range(20))
    assert redis_client.pubsub_channels("celery-task-meta-t*") == []


def test_a_lost_notice_only_delays_the_result(redis_url, redis_client, threads):
    wait = threads.submit(CeleryDefaults(backend=redis_url).AsyncResult("quiet").get, 60, interval=0.05)
    await_subscribers(redis_client, ["quiet"])
    redis_client.set("celery-task-meta-quiet", json.dumps({"status": "SUCCESS", "result": 1}))
    assert wait.result(30) == 1


def test_a_wait_finds_what_was_stored_while_redis_was_away(redis_url, redis_client, redis_proxy, threads):
    wait = threads.submit(CeleryDefaults(backend=redis_proxy.url).AsyncResult("away").get, **BY_NOTICE)
    await_subscribers(redis_client, ["away"])
    redis_proxy.refuse()
    CeleryDefaults(backend=redis_url).backend.mark_as_done("away", 1)
    redis_proxy.heal()
    assert wait.result(30) == 1


def test_a_wait_says_so_when_redis_stays_away(redis_proxy, monkeypatch):
    result = CeleryDefaults(backend=redis_proxy.url).AsyncResult("id")
    redis_proxy.refuse()
    with pytest.raises(exceptions.TimeoutError, match="unavailable"):
        result.get(timeout=0.05)
    monkeypatch.setattr(waiting, "MAX_OUTAGE_SECONDS", 0.05)
    with pytest.raises(exceptions.BackendError, match="unavailable"):
        result.get()


def test_a_parent_and_its_fork_can_wait_at_once(redis_url, redis_client, threads):
    app = CeleryDefaults(backend=redis_url)
    with pytest.raises(exceptions.TimeoutError):
        app.AsyncResult("leaves-connections-to-inherit").get(timeout=0.05)
    if not (child := os.fork()):
        try:
            os._exit(app.AsyncResult("child").get(**BY_NOTICE))
        finally:
            os._exit(1)
    wait = threads.submit(app.AsyncResult("parent").get, **BY_NOTICE)
    await_subscribers(redis_client, ["child", "parent"])
    app.backend.mark_as_done("child", 7)
    app.backend.mark_as_done("parent", 8)
    assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), wait.result(30)) == (7, 8)


def test_a_large_set_is_joined_by_notices(redis_url, redis_client, threads):
    app = CeleryDefaults(backend=redis_url)
    results = ResultSet([app.AsyncResult(f"m{n}") for n in range(2500)])
    wait = threads.submit(results.get, **BY_NOTICE)
    await_subscribers(redis_client, ["m0", "m2499"])
    for n in range(2500):
        app.backend.mark_as_done(f"m{n}", n)
    assert wait.result(30) == list(range(2500))
