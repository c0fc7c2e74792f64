"""The Celery app, which Potatoq runs unmodified."""

import json
import os

from celery import Celery, group

from benchmarks.peers.journal import RESULTS, URL, record

app = Celery("bench", broker=URL, backend=URL if RESULTS else None)
app.conf.update(json.loads(os.environ.get("BENCH_SETTINGS", "{}")))


@app.task
def noop(number: int) -> int:
    record()
    return number


def send(count: int) -> None:
    for number in range(count):
        noop.delay(number)


def send_group(count: int) -> None:
    group([noop.s(number) for number in range(count)]).apply_async()


def call() -> None:
    assert noop.delay(7).get(timeout=60) == 7
