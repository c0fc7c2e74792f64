"""How late a beat with many entries sends them."""

import time

import redis

from benchmarks.contestants import Contestant
from benchmarks.trial import BenchmarkError, Figures, Stage

ENTRIES = 10_000
START_SECONDS = 6  # for the beat to load its entries before the first is due
SPREAD_SECONDS = 5
OVERTIME_SECONDS = 4  # a beat that is later than this is stopped, so its lateness is a lower bound


def beat_spread(stage: Stage, contestant: Contestant) -> Figures:
    return _watch(stage, contestant, SPREAD_SECONDS)


def beat_burst(stage: Stage, contestant: Contestant) -> Figures:
    return _watch(stage, contestant, 0)


def _watch(stage: Stage, contestant: Contestant, spread: float) -> Figures:
    """Poll the queue's length: the oldest entry that is not in it yet is the latest one."""
    with stage.trial(contestant) as trial, redis.Redis.from_url(trial.url) as client:
        due = time.time() + START_SECONDS
        env = {"BENCH_ENTRIES": str(ENTRIES), "BENCH_DUE": str(due), "BENCH_SPREAD": str(spread)}
        program = contestant.worker.split()[0]
        beat = trial.processes.start(program, "-A", "benchmarks.peers.beat_app", "beat", env=env)
        sent, worst, elapsed = 0, 0.0, 0.0
        while sent < ENTRIES and elapsed < spread + OVERTIME_SECONDS:
            time.sleep(0.005)
            before, sent, elapsed = sent, client.llen("celery"), time.time() - due
            worst = max(worst, elapsed - spread * before / ENTRIES)
        if not beat.alive() or not 0 < sent <= ENTRIES:
            raise BenchmarkError(f"{contestant.name}'s beat sent {sent} of {ENTRIES}:\n{beat.log}")
    return {"worst_ms": worst * 1e3, "sent_per_second": sent / elapsed}
