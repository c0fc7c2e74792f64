"""Show on real Celery each loss or repeat that a rule of the doctor claims.

`python -m tests.doctor.proofs [NAME...]` takes some minutes, so it is not part of the test suite.
Timeouts are shortened from an hour to seconds.
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from celery.schedules import crontab

from tests.faults.rig import UNTIL_GATE, Options, Rig, open_rig
from tests.faults.scenarios import Outcome
from tests.support.install import ensure_installed
from tests.support.servers import SERVERS
from tests.support.wait import happens

Proof = Callable[[Rig], Outcome]
PROOFS: dict[str, tuple[str, Proof]] = {}
PATIENCE = 4
TIMEOUT = 3
SHORT_VISIBILITY = {
    "visibility_timeout": TIMEOUT,
    "unacked_restore_interval": 1,
    "unacked_restore_throttle": 1,
    "unacked_mutex_expire": TIMEOUT,
}


def proof(broker: str = "redis") -> Callable[[Proof], Proof]:
    def register(function: Proof) -> Proof:
        PROOFS[function.__name__] = broker, function
        return function

    return register


def is_gone(rig: Rig, key: str) -> Outcome:
    """Once the worker has moved on, the task has not finished and the broker has no trace of it."""
    rig.require(lambda: rig.answers(10), 0, "the worker stopped")
    vanished = rig.until(lambda: rig.stored(key) == 0, 10)
    finishes, repeats = len(rig.finishes(key)), rig.repeats(key)
    return vanished and finishes == repeats == 0, f"{vanished=} {finishes=} {repeats=}"


def is_repeated(rig: Rig, key: str, seconds: float = 30) -> Outcome:
    return rig.until(lambda: rig.repeats(key), seconds), f"starts={len(rig.starts(key))}"


@proof()
def killed_worker(rig: Rig) -> Outcome:
    (worker,) = rig.workers(1, slots=1)
    rig.send("victim", UNTIL_GATE)
    rig.begin("victim")
    worker.signal(signal.SIGTERM)
    waits = not happens(lambda: not worker.alive(), 10)
    worker.kill()
    rig.ready(rig.worker("spare", slots=1))
    lost, figures = is_gone(rig, "victim")
    return lost and waits, f"{figures} {waits=}"


@proof()
def killed_child(rig: Rig) -> Outcome:
    rig.configure(task_acks_late=True)
    rig.workers(1, slots=1)
    rig.send("victim", UNTIL_GATE)
    os.kill(rig.begin("victim")[0].pid, signal.SIGKILL)
    return is_gone(rig, "victim")


@proof()
def poison_task(rig: Rig) -> Outcome:
    rig.configure(task_acks_late=True, task_reject_on_worker_lost=True)
    rig.workers(1, slots=1)
    rig.send("poison", 0, task="crash")
    return rig.until(lambda: rig.repeats("poison") >= 10, 60), f"starts={len(rig.starts('poison'))}"


@proof()
def failed_task(rig: Rig) -> Outcome:
    rig.configure(task_acks_late=True)
    rig.workers(1, slots=1)
    rig.client.send_task("work", ("victim", "not a number"))
    rig.begin("victim")
    return is_gone(rig, "victim")


@proof()
def unknown_task(rig: Rig) -> Outcome:
    rig.workers(1, slots=1)
    rig.send("victim", 0, task="old.name")
    return is_gone(rig, "victim")


@proof()
def long_countdown(rig: Rig) -> Outcome:
    rig.configure(broker_transport_options=SHORT_VISIBILITY)
    rig.workers(1, slots=2)
    rig.send("late", 0, countdown=8 * TIMEOUT)
    return is_repeated(rig, "late")


@proof()
def long_task(rig: Rig) -> Outcome:
    rig.configure(task_acks_late=True, broker_transport_options=SHORT_VISIBILITY)
    rig.workers(1, slots=2)
    rig.send("long", UNTIL_GATE)
    return is_repeated(rig, "long")


@proof()
def two_beats(rig: Rig) -> Outcome:
    rig.configure(beat_schedule={"tick": {"task": "work", "schedule": 2.0, "args": ["tick", 0]}})
    rig.workers(1, slots=2)
    for beat in [rig.spawn(f"beat{number}", "beat") for number in range(2)]:
        beat.wait_for_log("Sending due task")
    since = time.time()
    time.sleep(10)
    ticks = sum(event.time > since for event in rig.starts("tick"))
    return ticks >= 8, f"{ticks=}, where 5 were due"


@proof()
def hourly_crontab(rig: Rig) -> Outcome:
    minutes = [datetime(2030, 1, 1, tzinfo=UTC) + timedelta(minutes=number) for number in range(24 * 60)]

    def is_due(now: datetime) -> bool:
        schedule = crontab(hour=7, nowfun=lambda: now, app=rig.client)
        return bool(schedule.is_due(now - timedelta(minutes=1)).is_due)

    fired = sum(map(is_due, minutes))
    return fired == 60, f"{fired=} times in a day"


@proof()
def full_redis(rig: Rig) -> Outcome:
    client: Any = rig.redis()
    rig.send("victim", 0)
    client.config_set("maxmemory-policy", "allkeys-lru")
    client.config_set("maxmemory", client.info()["used_memory"] + 2**20)
    time.sleep(2)  # Redis tells the age of a key in seconds
    for number in range(2000):
        client.set(f"cache-{number}", "x" * 5000)
    return not client.exists("celery"), f"waiting={client.llen('celery')}"


@proof()
def restarted_redis(rig: Rig) -> Outcome:
    client: Any = rig.redis()
    client.config_set("save", "3600 1 300 100 60 10000")  # Redis's own default
    rig.send("victim", 0)
    before = rig.stored("victim")
    rig.server.kill()
    rig.server.start()
    after = rig.stored("victim")
    return (before, after) == (1, 0), f"{before=} {after=}"


@proof("rabbitmq")
def consumer_timeout(rig: Rig) -> Outcome:
    server: Any = rig.server
    for name, milliseconds in (("consumer_timeout", 5000), ("channel_tick_interval", 1000)):
        server.ctl("eval", f"application:set_env(rabbit, {name}, {milliseconds}).")
    rig.configure(task_acks_late=True)
    workers = rig.workers(2, slots=1)
    rig.send("long", UNTIL_GATE)
    repeated, figures = is_repeated(rig, "long")
    closed = rig.until(lambda: any("PRECONDITION_FAILED" in worker.log for worker in workers), 10)
    return repeated and closed, f"{figures} {closed=}"


@proof("rabbitmq")
def lost_connection(rig: Rig) -> Outcome:
    server: Any = rig.server
    rig.configure(task_acks_late=True)
    rig.workers(1, slots=3)
    rig.send("long", UNTIL_GATE)
    _, worker = rig.begin("long")
    server.ctl("close_all_connections", "--global", "a network fault")
    repeated, figures = is_repeated(rig, "long")
    rig.open_gate(worker.name)
    both_finished = rig.until(lambda: len(rig.finishes("long")) == 2, 10)
    return repeated and both_finished, f"{figures} {both_finished=}"


@proof("rabbitmq")
def blocked_broker(rig: Rig) -> Outcome:
    server: Any = rig.server
    rig.send("before", 0)
    server.ctl("set_vm_memory_high_watermark", "0")
    keys = rig.send_many("victim", 20, 0)  # each of these returns without an error
    server.kill()
    server.start()
    rig.worker("w0", slots=1)
    rig.require(lambda: rig.finishes("before"), 20, "the worker never ran a task")
    happens(lambda: not rig.missing(keys), 10)
    missing, kept = rig.missing(keys), len(rig.finishes("before"))
    return missing > 0 and kept == 1, f"{missing=}/20, and the one before the alarm: {kept=}"


def main(names: list[str]) -> int:
    if unknown := set(names) - PROOFS.keys():
        sys.exit(f"There is no proof {min(unknown)!r}. Choose from {', '.join(PROOFS)}.")
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]  # they would point the client at someone's real broker
    failures = 0
    for name in names or PROOFS:
        broker, run = PROOFS[name]
        ensure_installed(SERVERS[broker])
        with open_rig(Options("celery", False, broker, PATIENCE, None), name) as rig:
            shown, figures = run(rig)
        failures += not shown
        print(f"{name:<17} {'shown' if shown else 'NOT SHOWN'}  {figures}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
