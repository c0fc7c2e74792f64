"""An app whose task awaits for 100 ms, which Potatoq runs on its asyncio pool."""

import asyncio

from celery import Celery

from benchmarks.peers.journal import URL, record

app = Celery("bench", broker=URL)


@app.task
async def nap() -> None:
    await asyncio.sleep(0.1)
    record()


def send(count: int) -> None:
    for _ in range(count):
        nap.delay()
