"""The Celery app, which Potatoq runs unmodified."""

import json
import os

from celery import Celery, chord, group

from benchmarks.peers.journal import RESULTS, URL, record

app = Celery("bench", broker=URL, backend=URL if RESULTS else None)
app.conf.update(json.loads(os.environ.get("BENCH_SETTINGS", "{}")))


@app.task
def noop(number: int) -> int:
    record()
    return number


@app.task
def total(numbers: list[int]) -> int:
    return sum(numbers)


def send(count: int) -> None:
    for number in range(count):
        noop.delay(number)


def send_group(count: int) -> None:
    group([noop.s(number) for number in range(count)]).apply_async()


def call_chord(count: int) -> None:
    result = chord([noop.s(number) for number in range(count)], total.s()).apply_async()
    assert result.get(timeout=500) == sum(range(count))


def call() -> None:
    assert noop.delay(7).get(timeout=60) == 7
