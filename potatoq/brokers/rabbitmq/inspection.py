"""What AMQP shows of a queue: how much is ready, and no more."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from amqp import spec

from potatoq.brokers.inspection import Delayed, HoldLimit, Inspection, QueueDepth, Withheld
from potatoq.brokers.rabbitmq import ladder, topology
from potatoq.brokers.rabbitmq.errors import Missing

if TYPE_CHECKING:
    from potatoq.brokers.rabbitmq.broker import RabbitMQBroker

KNOWN_QUEUES = "queues"


class RabbitMQInspection(Inspection):
    def __init__(self, broker: RabbitMQBroker) -> None:
        self._broker, self._readers = broker, broker.server.readers

    def queues(self) -> list[str]:
        """AMQP cannot list queues. These are those that a worker consumed, or this process declared."""
        known = {*self._broker.state.read(KNOWN_QUEUES), *self._broker.publisher.queue_names()}
        with self._readers.borrowed() as link:
            return sorted(name for name in known if topology.census(link, name))

    def depth(self, queue: str) -> QueueDepth:
        index = self._broker.delay_index
        with self._readers.borrowed() as link:
            ready = topology.ready_in(link, queue)
        return QueueDepth(ready, None, index.count(queue) if index else None, self.withheld(queue).waiting)

    def delayed_in_all(self) -> int | None:
        if self._broker.delay_index:
            return None
        with self._readers.borrowed() as link:
            return ladder.count(link)

    def heads(self, queue: str) -> list[bytes]:
        return self.ready(queue, 1)

    def ready(self, queue: str, limit: int) -> list[bytes]:
        """Nothing: a look at a message would count as a delivery of it."""
        return []

    def purge(self, queue: str) -> int:
        index = self._broker.delay_index
        purged = index.purge(queue) if index else 0
        for name in (queue, *(line.name for line in self._broker.lines.of([queue]))):
            with suppress(Missing), self._readers.borrowed() as link:
                purged += link.call(spec.Queue.Purge, "Bsb", 0, name, False).read("l")[0]
        return purged

    def delayed(self, queues: Sequence[str], limit: int) -> list[Delayed]:
        return self._broker.delay_index.soonest(queues, limit) if self._broker.delay_index else []

    def find_delayed(self, queues: Sequence[str], task_id: str) -> list[Delayed]:
        index = self._broker.delay_index
        return [entry for entry in index.find(task_id) if entry.queue in queues] if index else []

    def expedite(self, task_ids: Collection[str]) -> list[Delayed]:
        return self._broker.delay_index.expedite(task_ids) if self._broker.delay_index else []

    def withheld(self, queue: str) -> Withheld:
        return Withheld(sum(map(self._broker.lines.length, self._broker.lines.of([queue]))), 0)

    def hand_back(self, queue: str, limit: int) -> int:
        """Move the throttled messages. Delayed ones reach their queue with no worker of ours."""
        return self._broker.lines.empty(lambda line: line.queue == queue, limit)

    def celerys_hold_limit(self) -> HoldLimit:
        consequence = "makes RabbitMQ close the channel of a Celery worker that holds it"
        return HoldLimit(
            "consumer_timeout", topology.DEFAULT_CONSUMER_TIMEOUT, consequence, spared_by_ladder=True
        )
