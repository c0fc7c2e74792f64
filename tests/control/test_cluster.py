"""What holds with no worker, and what holds across several."""

import pytest

from potatoq import exceptions
from potatoq.app.control import flatten_reply
from potatoq.worker.embedded import EmbeddedWorker
from tests.support.apps import CeleryDefaults
from tests.support.commands import invoke
from tests.support.wait import until

CELERY_MONITOR = """
    from controlled import app

    state = app.events.State()
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, {"*": state.event})
        for _ in receiver.itercapture(timeout=60):
            for worker in state.workers.values():
                print(worker.hostname, worker.sw_ident, worker.status_string)
            for task in state.tasks.values():
                print(task.name, task.state, task.result)
"""


def test_orders_given_with_no_worker_running_hold(site):
    by_id, by_command = site.send("add", 1, 2), site.send("add", 1, 2, countdown=86400 * 90)
    by_stamp = site.send("add", 1, 2, stamped_headers=["tenant"], tenant=7)
    spared = site.send("add", 1, 2)
    site.app.GroupResult("group", [site.app.GroupResult("inner", [by_id])]).revoke()
    for words in (["revoke", by_command.id], ["revoke_by_stamped_headers", "tenant=7"]):
        assert "is stored" in invoke(site.app, "control", *words, "-t", "0", exit_code=69).stderr
    site.control.rate_limit("controlled.limited", "5/m")

    site.worker("potatoq", "one@test")
    assert spared.get(60) == 3
    for result in (by_id, by_command, by_stamp):
        with pytest.raises(exceptions.TaskRevokedError):
            result.get(60)
    assert "controlled.limited [rate_limit=5/m]" in site.ask("registered")


def test_revoking_a_delayed_task_marks_it_at_once_and_lasts_past_its_eta(site):
    worker = site.worker("potatoq", "one@test")
    result = site.send("add", 1, 2, countdown=86400)
    until(lambda: site.app.broker.inspection.depth("celery").delayed)
    worker.kill()
    site.control.revoke("shorter")
    site.app.conf.task_revoke_retention = site.app.conf.task_revoke_retention - 3600
    result.revoke()
    assert result.state == "REVOKED"
    assert site.app.broker.inspection.depth("celery").delayed == 0
    assert site.app.broker.state.revoked(10) == [result.id, "shorter"]


def test_a_mixed_cluster_shares_revokes_events_and_orders(site):
    site.processes.write("monitor.py", CELERY_MONITOR)
    monitor = site.processes.start("python", "monitor.py")
    ours = [
        site.worker("potatoq", "one@test", "-E", "--autoscale=3,1", wait=False),
        site.worker("potatoq", "two@test", "-E"),
    ]
    ours[0].wait_for_log("one@test ready")

    delayed = {site.send("add", n, n, countdown=3600).id for n in range(6)}
    until(lambda: site.app.broker.inspection.depth("celery").delayed == 6)
    answers = site.control.inspect(timeout=60, limit=2).scheduled()
    assert sorted(entry["request"]["id"] for each in answers.values() for entry in each) == sorted(delayed)
    assert len(site.inspect("two@test").scheduled()["two@test"]) == 6
    assert site.control.purge() == 6

    assert site.tell("autoscale", 4, 2) == {"ok": "autoscale now max=4 min=2"}
    until(lambda: len(site.ask("stats")["pool"]["processes"]) == 2)
    assert "autoscale" in site.tell("pool_grow")["error"]

    monitor.wait_for_log("one@test potatoq ONLINE")
    site.send("add", 20, 22)
    monitor.wait_for_log("controlled.add SUCCESS 42")

    site.control.revoke("stored-before-celery-started")
    theirs = site.worker("celery", "mingle@test")
    assert "stored-before-celery-started" in site.inspect("mingle@test").revoked()["mingle@test"]

    site.control.shutdown(["one@test", "two@test"])
    assert [worker.wait() for worker in ours] == [0, 0]
    monitor.wait_for_log("two@test potatoq OFFLINE")
    assert site.inspect("mingle@test").ping() and "Traceback" not in theirs.log


def test_a_command_that_raises_worker_terminate_hands_the_running_task_back_at_once(site):
    worker = site.worker("potatoq", "one@test", "--shutdown-timeout", "3600")
    with site.holding():
        site.control.broadcast("quit_now")
        assert worker.wait() == 0
        assert site.app.broker.inspection.depth("celery").ready == 1


def test_the_command_line_explains_misuse_and_silence(site):
    assert "No nodes replied" in invoke(site.app, "status", "-t", "0", exit_code=69).stderr
    assert "pool_grow [n]" in invoke(site.app, "control", "--list").stdout
    for words, advice in [
        (["inspect", "shutdown"], "Available inspect commands: active"),
        (["inspect"], "No command is given"),
        (["inspect", "ping", "extra"], "takes arguments: none"),
        (["control", "rate_limit", "add"], "takes arguments: <task_name>"),
        (["control", "pool_grow", "many"], "takes arguments: [n]"),
        (["control", "rate_limit", "add", "fast"], "100/m"),
        (["control", "terminate", "NOPE", "id"], "SIGTERM"),
    ]:
        assert advice in invoke(site.app, *words, exit_code=2).stderr
    assert site.control.rate_limits() == {} and site.app.broker.state.revoked(10) == []


def test_two_workers_of_one_name_are_pointed_out():
    with pytest.warns(exceptions.DuplicateNodenameWarning, match="a@host"):
        assert flatten_reply([{"a@host": 1}, {"b@host": 2}, {"a@host": 3}]) == {"a@host": 3, "b@host": 2}


def test_stats_describe_the_first_of_several_postgres_hosts(postgres_url, postgres_server):
    address = f"127.0.0.1:{postgres_server.port}"
    url = postgres_url.replace(address, f"{address},{address}")
    with CeleryDefaults(broker=url, set_as_current=False) as app, EmbeddedWorker(app):
        (stats,) = until(app.control.inspect().stats).values()
    assert (stats["broker"]["hostname"], stats["broker"]["port"]) == ("127.0.0.1", postgres_server.port)
