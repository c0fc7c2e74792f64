"""The Celery app, sending BENCH_PAYLOAD characters to each of BENCH_QUEUES."""

import os

from benchmarks.peers.celery_app import noop

PAYLOAD = "x" * int(os.environ.get("BENCH_PAYLOAD", 0))
QUEUES = os.environ.get("BENCH_QUEUES", "celery").split(",")


def send(count: int) -> None:
    for queue in QUEUES:
        for number in range(count):
            noop.apply_async([PAYLOAD or number], queue=queue)
