"""The Taskiq app, with a task that awaits for 100 ms."""

import asyncio

from benchmarks.peers.journal import record
from benchmarks.peers.taskiq_app import broker, producer_loop


@broker.task
async def nap() -> None:
    await asyncio.sleep(0.1)
    record()


def send(count: int) -> None:
    async def in_turn() -> None:
        for _ in range(count):
            await nap.kiq()

    producer_loop().run_until_complete(in_turn())
