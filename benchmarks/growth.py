"""Potatoq under loads that should not change what a task costs, and the experiments that only they need."""

import time
from dataclasses import replace
from typing import Any

import redis

from benchmarks import backlogs
from benchmarks.contestants import POTATOQ, Contestant
from benchmarks.trial import BenchmarkError, Figures, Stage, Trial, cpu_seconds
from potatoq.brokers.redis.layout import Layout
from tests.support.wait import until

MILLION = 1_000_000
QUEUES = tuple(f"q{number}" for number in range(100))
KEYS = Layout({}, 0).queue("celery")
TRICKLE_PAUSE = 0.005
SLOW_MICROSECONDS = 100


def case(name: str, potatoq: Contestant = POTATOQ, **load: Any) -> Contestant:
    return replace(potatoq.under(**load), name=f"{potatoq.server}-{name}", label="Baseline", guarantee="")


def on_queues(name: str, busy: tuple[str, ...]) -> Contestant:
    worker, env = f"{POTATOQ.worker} -Q {','.join(QUEUES)}", {"BENCH_QUEUES": ",".join(busy)}
    return replace(case(name, queues=busy), app="benchmarks.peers.growth_app", worker=worker, env=env)


def with_payload(kilobytes: int) -> Contestant:
    env = {"BENCH_PAYLOAD": str(kilobytes * 1000)}
    return replace(case(f"{kilobytes}kB", waiting=4000), app="benchmarks.peers.growth_app", env=env)


def idle_workers(stage: Stage, contestant: Contestant) -> Figures:
    """Measure workers with nothing to do, and then what a trickle of tasks to their queue adds to that."""
    seconds, count = stage.scale.seconds, stage.scale.of(contestant.load.workers)
    with stage.trial(contestant) as trial, redis.Redis.from_url(trial.url) as client:
        trial.produce("send", backlogs.MODELS)
        models: Any = client.lrange("celery", 0, -1)
        workers = [trial.start_worker("-n", f"idle{number}@bench") for number in range(count)]
        until(lambda: client.zcard(KEYS.workers) == count, 300, f"{count} workers")
        messages = backlogs.copies(models[0], models[1], MILLION)
        for _ in range(4 * count):  # a process's first task costs more
            client.lpush("celery", next(messages))
        sent = trial.wait_for(workers[0], backlogs.MODELS + 4 * count).finished
        time.sleep(1)
        pids = [process.pid for worker in workers for process in worker.members()]

        start = _spent(trial, pids)
        time.sleep(seconds)
        rested = _spent(trial, pids)
        tasks = int(seconds / TRICKLE_PAUSE)
        for _ in range(tasks):
            client.lpush("celery", next(messages))
            time.sleep(TRICKLE_PAUSE)
        if trial.wait_for(workers[0], sent + tasks).finished != sent + tasks:
            raise BenchmarkError(f"{contestant.name} ran {trial.finished()} of {sent + tasks}.")
        end = _spent(trial, pids)

    figures: Figures = {}
    for who in ("server", "workers"):
        at_rest = (rested[who] - start[who]) / (rested["clock"] - start["clock"])
        added = end[who] - rested[who] - at_rest * (end["clock"] - rested["clock"])
        figures |= {f"{who}_rest_percent": at_rest * 100, f"{who}_cpu_us": added / tasks * 1e6}
    return figures


def _spent(trial: Trial, pids: list[int]) -> Figures:
    reading = trial.read()
    return {"clock": reading.time, "server": reading.server_cpu, "workers": cpu_seconds(pids)}


def falling_due(stage: Stage, contestant: Contestant) -> Figures:
    """Let a worker find a mass of delayed tasks that are due at one instant, and read Redis's slow log."""
    count = stage.scale.of(contestant.load.delayed)
    with stage.trial(contestant) as trial, redis.Redis.from_url(trial.url) as client:
        trial.produce("send", 1)
        backlogs.park(client, "celery", count, due=time.time())
        client.config_set("slowlog-log-slower-than", SLOW_MICROSECONDS, "slowlog-max-len", MILLION)
        client.slowlog_reset()
        worker = trial.start_worker()
        first = trial.wait_for(worker, 1)
        until(lambda: not client.exists(KEYS.delayed), 120, "the last task to be made ready")
        seconds = time.perf_counter() - first.time
        trial.wait_for(worker, 2)  # the copies are tasks that run
        worker.kill()
        entries: Any = client.slowlog_get(MILLION)
    longest = max((entry["duration"] for entry in entries), default=SLOW_MICROSECONDS)
    return {"longest_ms": longest / 1e3, "seconds": seconds}
