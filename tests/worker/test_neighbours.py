"""What one task does, or has done to it, must not reach another in the same slot or process."""

import shutil
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.wait import happens, until
from tests.worker.cluster import Cluster


def start(cluster, *flags, **settings):
    shutil.copy(Path(__file__).with_name("crowded_jobs.py"), cluster.directory)
    return cluster.worker("--include", "crowded_jobs", *flags, **settings)


def send(cluster, task, *args):
    return cluster.client.send_task(f"crowded_jobs.{task}", args)


def terminate(cluster, result):
    assert cluster.client.control.revoke(result.id, terminate=True, reply=True, limit=1, timeout=30)


def test_terminating_a_finished_task_spares_the_next_in_its_slot(cluster):
    start(cluster)
    finished = cluster.send("quick", "finished")
    finished.get(30)
    following = send(cluster, "slow_to_arrive", "next")
    cluster.wait("arriving", "next")
    terminate(cluster, finished)
    cluster.open("next")
    assert following.get(30) == "next"


def test_an_at_most_once_task_that_a_blocked_loop_never_started_runs_after_the_kill(cluster):
    start(cluster, "-P", "asyncio", "--at-most-once", "jobs.quick", slots=2)
    blocker = send(cluster, "block_the_loop", "blocker")
    cluster.wait("start", "blocker")
    waiting = cluster.send("quick", "payment")
    until(lambda: cluster.depth().running == 2)
    terminate(cluster, blocker)
    assert waiting.get(30) == "payment"


def test_a_kill_waits_for_an_at_most_once_neighbour_and_its_outcome(processes, redis_url, redis_proxy):
    with Cluster(processes, redis_url) as cluster:
        urls = dict.fromkeys(("broker_url", "result_backend"), redis_proxy.url)
        worker = start(cluster, "-P", "threads", "--at-most-once", "jobs.payment", slots=2, **urls)
        payment, _ = cluster.begin("payment", "payment")
        stuck = cluster.client.send_task("crowded_jobs.block_a_thread", time_limit=0.1)
        worker.wait_for_log("will not stop")
        redis_proxy.refuse()
        cluster.open("payment")
        process = cluster.wait("task_postrun", "payment")[0].pid
        assert not happens(lambda: not psutil.pid_exists(process), 0.5)
        redis_proxy.heal()
        assert payment.get(30) == "a"
        assert cluster.dead_letter(stuck).reason == "time_limit"


def test_a_kill_waits_no_longer_than_the_neighbours_hard_limit(cluster):
    start(cluster, "-P", "asyncio", "--at-most-once", "jobs.awaits", slots=2)
    payment, _ = cluster.begin("awaits", "payment", time_limit=3)
    stuck = cluster.send("hog", "hog", 600, time_limit=0.1)
    assert [cluster.dead_letter(result).reason for result in (payment, stuck)] == ["time_limit"] * 2


def test_a_cancel_that_comes_after_its_run_does_not_end_the_process(cluster):
    worker = start(cluster, "-P", "asyncio", slots=2)
    plain, _ = cluster.begin("gated", "plain")
    send(cluster, "block_the_loop", "blocker")
    cluster.wait("start", "blocker")
    terminate(cluster, plain)
    cluster.open("plain")
    until(lambda: "finish" in cluster.story("plain") or len(cluster.notes("start", "blocker")) > 1)
    cluster.open("blocker")
    cluster.settle()
    for key in ("one", "for each slot"):
        cluster.begin("gated", key)
    cluster.open("one")
    cluster.open("for each slot")
    assert "exited with status" not in worker.log


@pytest.mark.parametrize("pool", ["gevent", "asyncio"])
def test_only_a_coroutine_sees_the_loop_and_none_can_end_it(cluster, pool):
    """Django refuses a query, and asyncio a second loop, wherever one seems to be running."""
    start(cluster, "-P", pool, slots=2)
    assert send(cluster, "exit_in_a_subtask").get(30) == "survived"
    assert send(cluster, "look_from_a_coroutine", "job").get(30) is True
    assert cluster.notes("hook", "job")[0].detail is False
    assert send(cluster, "run_a_loop_of_its_own").get(30) == [False, "slept"]
    _, task = cluster.begin("awaits", "later")
    assert [note.detail for note in cluster.notes("set up")] == [task.detail]  # an async receiver's loop


def test_greenlets_wait_on_sockets_together_and_one_is_ended_alone(cluster):
    worker = start(cluster, "-P", "gevent", slots=3)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        calls = [(send(cluster, "receive", server.getsockname()[1]), server.accept()[0]) for _ in range(3)]
        terminate(cluster, calls[0][0])
        calls[0][1].settimeout(30)
        assert calls[0][1].recv(1) == b""
        for _, connection in calls[1:]:
            connection.sendall(b"hello")
        assert [result.get(30) for result, _ in calls[1:]] == ["hello", "hello"]
        for _, connection in calls:
            connection.close()
    assert "Traceback" not in worker.log


def test_a_queue_that_was_made_at_import_dispatches_between_greenlets(cluster):
    start(cluster, "-P", "gevent", slots=2)
    assert send(cluster, "wait_on_a_queue").get(15) == "woken"
