"""The Dramatiq app, with its default middleware."""

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from benchmarks.peers.journal import RESULTS, URL, record

if URL.startswith("amqp"):
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    broker = RabbitmqBroker(url=URL)
else:
    broker = RedisBroker(url=URL)
if RESULTS:
    broker.add_middleware(Results(backend=RedisBackend(url=URL), store_results=True))
dramatiq.set_broker(broker)


@dramatiq.actor
def noop(number: int) -> int | None:
    record()
    return number if RESULTS else None  # Dramatiq logs a warning for each result that it discards


def send(count: int) -> None:
    for number in range(count):
        noop.send(number)


def send_group(count: int) -> None:
    dramatiq.group([noop.message(number) for number in range(count)]).run()


def call() -> None:
    assert noop.send(7).get_result(block=True, timeout=60_000) == 7
