"""What is done to a contestant. One experiment can feed several rows."""

import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.contestants import Contestant
from benchmarks.producer import timed
from benchmarks.trial import BenchmarkError, open_trial


@dataclass(frozen=True)
class Scale:
    rounds: int
    seconds: float  # sending, draining and calling each stop at this time, if not at their count
    backlog: int
    group: int
    calls: int
    imports: int


FULL = Scale(rounds=5, seconds=8, backlog=50_000, group=10_000, calls=1000, imports=7)
QUICK = Scale(rounds=1, seconds=1.2, backlog=20_000, group=2000, calls=100, imports=3)

Figures = dict[str, float]
Experiment = Callable[[Contestant, Scale], Figures]


def backlog(contestant: Contestant, scale: Scale, results: bool = False) -> Figures:
    """Fill the queue with no worker running, then start one and watch it drain."""
    with open_trial(contestant, results) as trial:
        fill = "fill_in_groups" if contestant.server == "rabbitmq" else "fill"
        filled = trial.produce(fill, scale.backlog, scale.seconds)
        launched, worker = time.perf_counter(), trial.start_worker()
        first = trial.wait_for(1, worker)
        # The first twentieth is left out, since the processes do not all start at once.
        warm = trial.wait_for(filled["sent"] // 20, worker)
        end = trial.wait_for(filled["sent"], worker, scale.seconds)
        memory = sum(process.memory_full_info().pss for process in worker.members())
        drained = end.finished - warm.finished
        if not drained or trial.finished() > filled["sent"]:
            raise BenchmarkError(f"{contestant.name} ran {trial.finished()} of {filled['sent']}: no rate.")
    return {
        "sent_per_second": filled["rate"],
        "drained_per_second": drained / (end.time - warm.time),
        "first_task_ms": (first.time - launched) * 1e3,
        "megabytes": memory / 1e6,
        "server_cpu_us": (end.server_cpu - warm.server_cpu) / drained * 1e6,
    }


def backlog_with_results(contestant: Contestant, scale: Scale) -> Figures:
    return backlog(contestant, scale, results=True)


def awaiting(contestant: Contestant, scale: Scale) -> Figures:
    return backlog(contestant, replace(scale, backlog=10_000, seconds=30))


def group(contestant: Contestant, scale: Scale) -> Figures:
    with open_trial(contestant) as trial:
        return {"sent_per_second": trial.produce("group", scale.group, scale.seconds)["rate"]}


def chords(contestant: Contestant, scale: Scale) -> Figures:
    with open_trial(contestant, results=True) as trial:
        trial.start_worker()
        seconds = trial.produce("chords", scale.group, scale.seconds)
    return {
        "members_per_second": scale.group / seconds["large"],
        "growth": seconds["large"] / seconds["small"],
    }


def round_trips(contestant: Contestant, scale: Scale) -> Figures:
    with open_trial(contestant, results=True) as trial:
        trial.start_worker()
        durations = sorted(trial.produce("calls", scale.calls, scale.seconds))
    return {
        "median_ms": statistics.median(durations) * 1e3,
        "p99_ms": durations[math.ceil(len(durations) * 0.99) - 1] * 1e3,
    }


def pickups(contestant: Contestant, scale: Scale) -> Figures:
    with open_trial(contestant) as trial:
        trial.start_worker()
        return {"median_ms": statistics.median(trial.produce("pickups", scale.calls, scale.seconds)) * 1e3}


def claims(contestant: Contestant, scale: Scale) -> Figures:
    with open_trial(contestant) as trial:
        return {"us": float(trial.run("python", "-m", "benchmarks.sql_claims", str(scale.seconds))) * 1e6}


def admin_queries(contestant: Contestant, scale: Scale) -> Figures:
    with open_trial(contestant) as trial:
        return dict(json.loads(trial.run("python", "-m", "benchmarks.admin_queries", str(scale.seconds))))


def definition(contestant: Contestant, scale: Scale) -> Figures:
    """Time a whole interpreter that imports the library and defines an app."""
    source = contestant.definition or f"import {contestant.app}"
    with open_trial(contestant) as trial:
        durations = [timed(trial.run, "python", "-c", source) for _ in range(scale.imports)]
    return {"ms": statistics.median(durations) * 1e3}
