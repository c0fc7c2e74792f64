"""Times one contestant's producer, in a process of its own, and prints the figures as JSON.

Run as `python -m benchmarks.producer APP ACTION COUNT SECONDS`.
"""

import importlib
import json
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

STRIDE = 100


def timed(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def send(app: ModuleType, count: int, seconds: float) -> None:
    app.send(count)


def send_group(app: ModuleType, count: int, seconds: float) -> None:
    app.send_group(count)


def loop(app: ModuleType, count: int, seconds: float) -> float:
    """Return the rate of sending `count` tasks one by one, or as many as `seconds` allow."""
    app.send(1)  # connects
    sent, elapsed = 0, 0.0
    while sent < count and elapsed < seconds:
        elapsed += timed(app.send, STRIDE)
        sent += STRIDE
    return sent / elapsed


def group(app: ModuleType, count: int, seconds: float) -> float:
    app.send(1)
    return count / timed(app.send_group, count)


def chords(app: ModuleType, count: int, seconds: float) -> dict[str, float]:
    """Time a chord of `count` members, and one a tenth of that size."""
    app.call_chord(20)  # waits for the worker to start, and warms its processes
    return {"small": timed(app.call_chord, count // 10), "large": timed(app.call_chord, count)}


def calls(app: ModuleType, count: int, seconds: float) -> list[float]:
    """Time `count` round trips, or as many as `seconds` allow, each to a worker that has gone idle."""
    for _ in range(5):  # waits for the worker to start, and warms its processes
        app.call()
    durations: list[float] = []
    deadline = time.monotonic() + seconds
    while len(durations) < count and time.monotonic() < deadline:
        time.sleep(0.005)
        durations.append(timed(app.call))
    return durations


def pickups(app: ModuleType, count: int, seconds: float) -> list[float]:
    """Time tasks from just before they are sent until they run, each on a worker that has long been idle."""
    journal, pauses = Path(os.environ["BENCH_JOURNAL"]), random.Random(0)

    def send_and_watch() -> None:
        before = journal.stat().st_size
        app.send(1)
        while journal.stat().st_size == before:
            time.sleep(0.0002)

    send_and_watch()  # waits for the worker to start
    durations: list[float] = []
    deadline = time.monotonic() + seconds
    while len(durations) < count and time.monotonic() < deadline:
        time.sleep(pauses.uniform(0.06, 0.1))  # uneven, or it could keep step with a poll
        durations.append(timed(send_and_watch))
    return durations


ACTIONS = {each.__name__: each for each in (send, send_group, loop, group, chords, calls, pickups)}

if __name__ == "__main__":
    module, action, count, seconds = sys.argv[1:]
    print(json.dumps(ACTIONS[action](importlib.import_module(module), int(count), float(seconds))))
