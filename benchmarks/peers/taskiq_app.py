"""The Taskiq app: an async task, uvloop, orjson, and the stream broker, since the list broker has no acks."""

import asyncio
from functools import cache

import uvloop
from taskiq.serializers import ORJSONSerializer
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.peers.journal import RESULTS, URL, record

broker = RedisStreamBroker(URL, consumer_id="0").with_serializer(ORJSONSerializer())
if RESULTS:
    broker.with_result_backend(RedisAsyncResultBackend(URL))


@broker.task
async def noop(number: int) -> int:
    record()
    return number


@cache
def producer_loop() -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    loop.run_until_complete(broker.startup())
    return loop


def send(count: int) -> None:
    async def in_turn() -> None:
        for number in range(count):
            await noop.kiq(number)

    producer_loop().run_until_complete(in_turn())


def call() -> None:
    async def round_trip() -> None:
        task = await noop.kiq(7)
        # Taskiq polls for results, by default every 200 ms.
        assert (await task.wait_result(check_interval=0.001, timeout=60)).return_value == 7

    producer_loop().run_until_complete(round_trip())
