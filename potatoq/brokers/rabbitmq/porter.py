"""The thread that hands messages back. RabbitMQ would count a requeue, so it publishes a copy first."""

import logging
import queue
import threading
from collections.abc import Callable

from potatoq.brokers.rabbitmq import wire
from potatoq.brokers.rabbitmq.holdings import Held
from potatoq.brokers.rabbitmq.publisher import Publisher, Shipment
from potatoq.exceptions import BrokerUnavailable, ImproperlyConfigured, PublishError
from potatoq.protocol.message import UnreadableMessage

logger = logging.getLogger("celery.worker.consumer")


class Porter:
    def __init__(self, publisher: Publisher, on_done: Callable[[Held, bool], None]) -> None:
        """`on_done` is told whether the copy was confirmed."""
        self._publisher, self._on_done = publisher, on_done
        self._load: queue.SimpleQueue[Held | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="potatoq-porter", daemon=True)

    def carry(self, held: Held) -> None:
        self._load.put(held)
        if self._thread.ident is None:
            self._thread.start()

    def finish(self, seconds: float) -> None:
        self._load.put(None)
        if self._thread.ident is not None:
            self._thread.join(seconds)

    def _run(self) -> None:
        while held := self._load.get():
            if held.channel.alive:
                self._on_done(held, self._copy(held))

    def _copy(self, held: Held) -> bool:
        shipment = Shipment()
        try:
            shipment.add_for_queue(wire.copy_of(wire.unpack(held.raw), held.trip), held.queue)
            self._publisher.send(shipment, outlasts_alarms=True)
        except (BrokerUnavailable, ImproperlyConfigured, PublishError, UnreadableMessage) as error:
            logger.warning("Cannot hand a message back to %r, so this worker keeps it: %s", held.queue, error)
            return False
        return True
