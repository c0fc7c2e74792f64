"""Fills a broker, then prints the median milliseconds of `status` and of each dashboard page's query.

Run as `python -m benchmarks.admin_queries SECONDS`.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from itertools import islice

import psycopg

from benchmarks.peers.journal import URL
from benchmarks.producer import timed
from potatoq import Potatoq
from potatoq.admin import audit, delayed, failed, schedules, status, tasks
from potatoq.brokers.values import DeadLetter, Outgoing, Route, Settlement
from potatoq.protocol.message import Message

QUEUE = "q"
BATCH = 1000
KINDS_OF_FAILURE = 20


def send(app: Potatoq, prefix: str, count: int, due: float | None) -> None:
    for first in range(0, count, BATCH):
        headers = ({"task": "t", "id": f"{prefix}-{n}"} for n in range(first, min(first + BATCH, count)))
        messages = (Message(b"[[1], {}, {}]", "application/json", "utf-8", each, {}) for each in headers)
        app.broker.publish([Outgoing(message, Route("", QUEUE), due) for message in messages], timeout=60)


def fill(app: Potatoq, delayed_count: int, failed_count: int) -> None:
    consumer = app.broker.consumer("bench")
    consumer.consume([app.amqp.queues[QUEUE]])
    consumer.renew([])  # Redis parks only where a worker is present
    lane = consumer.lane()
    lane.queues = [QUEUE]
    send(app, "failed", failed_count, None)
    for first in range(0, failed_count, 100):
        _, claimed = lane.turn([], [f"token-{n}" for n in range(first, first + 100)])
        names = (f"task-{place % KINDS_OF_FAILURE}" for place in range(len(claimed)))
        letters = (
            DeadLetter(one.token, QUEUE, one.raw, "failed", time.time(), True, one.token, name, "ValueError")
            for one, name in zip(claimed, names, strict=True)
        )
        lane.turn(list(map(Settlement, claimed, letters)), [])
    send(app, "delayed", delayed_count, time.time() + 86400)
    send(app, "ready", 10, None)
    if URL.startswith("postgres"):
        with psycopg.connect(URL, autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE")  # as autovacuum would within a minute
    (queue,) = status.queues(app)
    if queue.failed != failed_count or not 0.9 < (queue.delayed or 0) / delayed_count < 1.1:
        sys.exit(f"The broker does not hold what was sent: {queue}")


def queries(app: Potatoq) -> dict[str, Callable[[], object]]:
    """None of them waits for workers, which takes the same second whatever the backlog."""
    broker = app.broker
    return {
        "status": lambda: (status.queues(app), status.beat_leaders(app)),
        "delayed-page": lambda: delayed.waiting(app, 100, timeout=0),
        "failed-page": lambda: (
            failed.groups(broker),
            [*islice(failed.select(broker, failed.Selection()), 50)],
        ),
        "task-page": lambda: [tasks.locate(app, each, 0) for each in ("delayed-500", "token-500", "unknown")],
        "other-pages": lambda: (schedules.list_entries(app), audit.entries(app)),
    }


if __name__ == "__main__":
    with Potatoq("bench", broker=URL, task_default_queue=QUEUE) as bench:
        bench.conf.update(task_lease_seconds=3600, broker_connection_timeout=60)
        fill(bench, int(os.environ["BENCH_DELAYED"]), int(os.environ["BENCH_FAILED"]))
        timings: dict[str, list[float]] = {name: [] for name in queries(bench)}
        deadline = time.monotonic() + float(sys.argv[1])
        while time.monotonic() < deadline:
            for name, query in queries(bench).items():
                timings[name].append(timed(query) * 1e3)
    print(json.dumps({name: statistics.median(values) for name, values in timings.items()}))
