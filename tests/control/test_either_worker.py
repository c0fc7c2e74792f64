"""Our client gets the same answers from a Celery worker and from ours."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from threading import Event
from unittest.mock import ANY

import pytest

from potatoq import exceptions
from potatoq.protocol.ids import new_id
from potatoq.utils.installed import celery_is_before
from tests.support.commands import invoke
from tests.support.wait import until


def is_old_celery(site):
    return site.program == "celery" and celery_is_before(5, 7)


def described(result, name, args, **fields):
    return {
        "id": result.id,
        "name": f"controlled.{name}",
        "type": f"controlled.{name}",
        "args": args,
        "kwargs": {},
        "hostname": "one@test",
        "delivery_info": {"exchange": "", "routing_key": "celery", "priority": 0, "redelivered": False},
        **fields,
    }


@contextmanager
def monitor(app):
    state, listening, events = app.events.State(), Event(), []
    receiver = app.events.Receiver(None, {"*": lambda event: (state.event(event), events.append(event))})
    receiver.on_iteration = listening.set
    with ThreadPoolExecutor() as pool:
        capture = pool.submit(receiver.capture)
        try:
            assert listening.wait(60)
            yield state, events
        finally:
            receiver.should_stop = True
            app.control.heartbeat()
        capture.result()


def test_it_describes_itself(either):
    assert either.ask("ping") == {"ok": "pong"}
    assert either.ask("clock")["clock"] > 0
    assert "software -> celery:" in either.ask("report")["ok"]
    assert {"controlled.add", "controlled.limited [rate_limit=100/s]"} <= set(either.ask("registered"))
    assert "controlled.add [name=controlled.add]" in either.ask("registered", "name")
    (queue,) = either.ask("active_queues")
    assert (queue["name"], queue["routing_key"], queue["exchange"]["type"]) == ("celery", "celery", "direct")
    conf = either.ask("conf")
    assert conf["worker_pool_restarts"] is True
    assert "hunter2" not in json.dumps([conf, either.ask("report"), either.ask("conf", True)])


def test_stats_count_the_runs(either):
    slot = either.send("process_id").get(60)
    stats = either.ask("stats")
    assert (stats["pid"], stats["pool"]["processes"]) == (either.process.pid, [slot])
    assert stats["total"]["controlled.process_id"] >= 1 and stats["rusage"]["maxrss"] > 0
    assert (stats["broker"]["transport"], stats["broker"]["hostname"]) == ("redis", "127.0.0.1")


def test_a_pattern_chooses_the_workers(either):
    assert either.control.inspect(pattern="one@*", matcher="glob", limit=1, timeout=60).ping()
    assert either.control.inspect(pattern="two@*", matcher="glob", timeout=0.2).ping() is None
    assert either.control.ping(["two@test"], timeout=0.2) == []


def test_a_running_task_is_listed(either):
    with either.holding() as result:
        (active,) = until(lambda: either.ask("active"))
        run = {"time_start": pytest.approx(time.time(), abs=120), "acknowledged": True, "worker_pid": ANY}
        assert active == described(result, "hold", [ANY], **run)
        assert either.ask("query_task", result.id, "other") == {result.id: ["active", active | run]}
        assert either.ask("active", safe=True)[0]["args"] == f"({active['args'][0]!r},)"
    result.get(60)
    until(lambda: either.ask("active") == either.ask("reserved") == [])


def test_a_delayed_task_is_listed_until_it_is_revoked(either):
    eta = datetime.now(UTC) + timedelta(minutes=30)
    result = either.send("add", 1, 2, eta=eta)
    request = described(result, "add", [1, 2], time_start=None, acknowledged=False, worker_pid=None)
    assert until(lambda: either.ask("scheduled")) == [
        {"eta": eta.isoformat(), "priority": 6, "request": request}
    ]
    if not is_old_celery(either):
        assert either.ask("query_task", [result.id]) == {result.id: ["scheduled", request]}
    assert "flagged as revoked" in either.tell("revoke", result.id)["ok"]
    assert result.id in either.ask("revoked")
    if either.program == "celery" and celery_is_before(5, 6):
        return  # it records the revoke only when the task falls due
    with pytest.raises(exceptions.TaskRevokedError):
        result.get(60)


def test_a_revoke_marks_only_tasks_that_have_not_started(either):
    if is_old_celery(either):
        pytest.skip("Before 5.7, Celery marks either every task or none.")
    queued, elsewhere = either.send("add", 1, 2, queue="unserved"), either.app.AsyncResult(new_id())
    either.app.backend.mark_as_started(elsewhere.id)
    with either.holding() as here:
        until(lambda: either.ask("active"))
        either.tell("revoke", [queued, elsewhere, here])
        assert (queued.state, elsewhere.state, here.state) == ("REVOKED", "STARTED", "PENDING")
    assert here.get(60)


def test_a_running_task_can_be_terminated(either):
    with either.holding() as result:
        until(lambda: either.ask("active"))
        assert either.tell("terminate", result.id, signal="KILL") == {"ok": f"terminate: {result.id}"}
        with pytest.raises(exceptions.TaskRevokedError, match="terminated"):
            result.get(60)
    assert either.send("add", 1, 2).get(60) == 3


def test_tasks_are_revoked_by_their_stamps(either):
    tenant = new_id()
    stamped = {"stamped_headers": ["tenant"], "tenant": tenant}
    with either.holding(**stamped) as running:
        until(lambda: either.ask("active"))
        either.tell("revoke_by_stamped_headers", {"tenant": [tenant, "other"]}, terminate=True)
        for result in (running, either.send("add", 1, 2, **stamped)):
            with pytest.raises(exceptions.TaskRevokedError):
                result.get(60)
    assert either.send("add", 1, 2, stamped_headers=["tenant"], tenant="spared").get(60) == 3


def test_limits_can_be_changed(either):
    assert either.tell("rate_limit", "controlled.add", "500/s") == {"ok": "new rate limit set successfully"}
    assert "controlled.add [rate_limit=500/s]" in either.ask("registered")
    assert either.tell("rate_limit", "controlled.add", None) == {"ok": "rate limit disabled successfully"}
    assert either.tell("rate_limit", "nothing", "1/s") == {"error": "unknown task"}
    assert either.tell("time_limit", "nothing", 1) == {"error": "unknown task"}
    assert either.tell("time_limit", "controlled.hold_in_time", soft=0.2) == {
        "ok": "time limits set successfully"
    }


def test_queues_can_be_added_and_cancelled(either):
    result = either.send("add", 1, 2, queue="extra")
    assert either.tell("add_consumer", "extra") == {"ok": "add consumer extra"}
    assert result.get(60) == 3
    assert either.tell("cancel_consumer", "extra") == {"ok": "no longer consuming from extra"}
    until(lambda: [queue["name"] for queue in either.ask("active_queues")] == ["celery"])


def test_the_apps_own_commands_are_answered(either):
    assert either.tell("broadcast", "double", {"n": 4}) == {"ok": "one@test says 8"}
    assert "TypeError" in either.tell("broadcast", "double", {"wrong": 4})["error"]
    assert "nonsense" in either.tell("broadcast", "nonsense")["error"]


def test_events_build_a_picture_of_the_cluster(either):
    either.app.conf.task_send_sent_event = True
    with monitor(either.app) as (state, events):
        assert either.tell("enable_events") == {"ok": "task events enabled"}
        assert either.tell("enable_events") == {"ok": "task events already enabled"}
        good, bad = either.send("add", 1, 2, argsrepr="(hidden)"), either.send("fail")
        until(lambda: all(each.id in state.tasks and state.tasks[each.id].ready for each in (good, bad)), 60)
        until(lambda: state.workers["one@test"].sw_sys and state.tasks[good.id].sent)
        assert either.tell("disable_events") == {"ok": "task events disabled"}
    either.app.conf.task_send_sent_event = False

    task, failure = state.tasks[good.id], state.tasks[bad.id]
    assert (task.state, task.name, task.args, task.result) == ("SUCCESS", "controlled.add", "(hidden)", "3")
    assert task.sent and task.received <= task.started <= task.succeeded and task.runtime >= 0
    assert (task.queue, task.worker.hostname, task.worker.pid) == ("celery", "one@test", either.process.pid)
    assert (failure.state, failure.retries, failure.exception) == ("FAILURE", 1, "KeyError('again')")
    assert failure.retried and "KeyError" in failure.traceback
    assert all({"hostname", "timestamp", "pid", "clock", "utcoffset"} <= event.keys() for event in events)


def test_the_command_line_prints_what_celerys_does(either):
    flags = ["-t", "60", "-d", "one@test"]
    command = (
        ["inspect", "ping"] if either.program == "potatoq" else ["control", "cancel_consumer", "none", "-j"]
    )
    theirs = either.processes.run("celery", "-A", "controlled", *command, *flags).stdout
    assert invoke(either.app, "-C", *command, *flags).stdout == theirs
    assert invoke(either.app, "-C", "status", *flags).stdout == "->  one@test: OK\n\n1 node online.\n"
    assert json.loads(invoke(either.app, "inspect", "ping", "--json", *flags).stdout) == {
        "one@test": {"ok": "pong"}
    }


def test_the_pool_can_grow_and_shrink(either):
    assert either.tell("pool_grow", 1) == {"ok": "pool will grow"}
    with either.holding() as first, either.holding() as second:
        assert len(either.ask("stats")["pool"]["processes"]) == 2
    assert first.get(60) and second.get(60)
    until(lambda: either.ask("active") == [])
    assert either.tell("pool_shrink", 1) == {"ok": "pool will shrink"}
    until(lambda: len(either.ask("stats")["pool"]["processes"]) == 1, 60)
    assert "Autoscale not enabled" in either.tell("autoscale", 4, 1)["error"]
