"""Flower and celery-manager, running on real Celery, watch and steer our worker."""

import pytest

from tests.control.monitors import PATIENCE, Flower, Manager
from tests.support.wait import happens, until

NAME = "one@test"


@pytest.fixture(scope="module")
def monitors(ours):
    assert "ok" in ours.tell("enable_events")
    return {"flower": Flower(ours.processes), "celery-manager": Manager(ours.processes)}


@pytest.fixture(scope="module", params=["flower", "celery-manager"])
def monitor(request, monitors, ours):
    monitor = monitors[request.param]
    monitor.connect()

    def hears_events():
        probe = ours.send("add", 0, 0)
        return happens(lambda: monitor.task(probe.id), 2)

    until(hears_events, PATIENCE)
    return monitor


def wait_for_card(monitor, name=NAME, **expected):
    until(lambda: expected.items() <= (monitor.worker(name) or {}).items(), PATIENCE, str(expected))


def wait_for_task(monitor, task_id, *expected):
    until(lambda: monitor.task(task_id) == expected, PATIENCE, str(expected))


def test_it_starts_tasks_and_shows_how_they_end(monitor, ours):
    added, failed = monitor.start_task("controlled.add", [20, 22]), monitor.start_task("controlled.fail", [])
    wait_for_task(monitor, added, "controlled.add", "succeeded", NAME)
    wait_for_task(monitor, failed, "controlled.fail", "failed", NAME)
    assert ours.app.AsyncResult(added).get(PATIENCE) == 42


def test_it_shows_and_revokes_a_running_and_a_delayed_task(monitor, ours):
    delayed = ours.app.AsyncResult(monitor.start_task("controlled.add", [1, 2], countdown=86400))
    until(lambda: ours.app.broker.inspection.depth("celery").delayed, PATIENCE)
    with ours.holding() as running:
        wait_for_card(monitor, pid=ours.process.pid, active=[running.id], delayed=[delayed.id])
        monitor.revoke(delayed.id, terminate=False)
        monitor.revoke(running.id, terminate=True)
        until(lambda: (running.state, delayed.state) == ("REVOKED", "REVOKED"), PATIENCE)
        wait_for_task(monitor, running.id, "controlled.hold", "revoked", NAME)
        wait_for_task(monitor, delayed.id, "controlled.add", "revoked", NAME)
    assert ours.ask("scheduled") == []


def test_it_changes_the_pool_and_the_queues(monitor, ours):
    monitor.resize(NAME, "grow")
    monitor.change_queue(NAME, "add", "extra")
    with ours.holding():
        assert ours.send("add", 1, 2, queue="extra").get(PATIENCE) == 3
    wait_for_card(monitor, slots=2, queues=["celery", "extra"])
    monitor.resize(NAME, "shrink")
    monitor.change_queue(NAME, "cancel", "extra")
    wait_for_card(monitor, slots=1, queues=["celery"])


def test_it_sets_and_lifts_a_rate_limit(monitor, ours):
    monitor.limit_rate(NAME, "controlled.limited", "1/h")
    until(lambda: "controlled.limited [rate_limit=1/h]" in ours.ask("registered"), PATIENCE)
    results = [ours.send("limited") for _ in range(4)]
    until(lambda: ours.app.broker.inspection.depth("celery").throttled >= 3, PATIENCE)
    monitor.limit_rate(NAME, "controlled.limited", "0")
    assert [result.get(PATIENCE) for result in results] == ["ran"] * 4


def test_it_shuts_down_one_worker_and_no_other(monitor, ours):
    spare = ours.worker("potatoq", "spare@test", "-Q", "spare")
    wait_for_card(monitor, "spare@test", pid=spare.pid, queues=["spare"])
    monitor.shut_down("spare@test")
    assert spare.wait() == 0
    assert ours.ask("ping") == {"ok": "pong"}
    assert "Traceback" not in monitor.server.log
