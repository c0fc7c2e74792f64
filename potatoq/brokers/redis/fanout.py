"""Task queues on a fanout exchange. Redis only broadcasts to them, so a worker stores what it hears."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

from potatoq.brokers.redis.layout import label
from potatoq.brokers.redis.routing import bindings_of
from potatoq.brokers.redis.store import Store
from potatoq.brokers.redis.subscription import Subscription, literal
from potatoq.protocol.ids import new_id

if TYPE_CHECKING:
    from kombu import Queue

_REMEMBER_MILLISECONDS = 60_000


def listening_queues(store: Store, queues: Sequence[Queue]) -> dict[str, set[str]]:
    """Return the names of the fanout queues by the channel pattern that feeds them."""
    patterns: dict[str, set[str]] = {}
    for queue in queues:
        for exchange, key in bindings_of(queue):
            if exchange.type == "fanout":
                pattern = literal(store.layout.channel(exchange.name))
                if key and store.layout.channels_have_keys:
                    pattern += "/" + key.replace("#", "*")
                patterns.setdefault(pattern, set()).add(queue.name)
    return patterns


class Relay:
    def __init__(self, store: Store, queues: dict[str, set[str]]) -> None:
        self._store = store
        self._heard: list[tuple[str, bytes]] = []
        self.queues = queues
        self.subscription = Subscription(store.server.link(), queues)

    def forward(self) -> None:
        """Push what has been heard to its queues, from where it is leased like any other message."""
        plan, layout = self._store.plan(), self._store.layout
        self._heard += self.subscription.read(0)
        for pattern, raw in self._heard:
            for queue in self.queues[pattern]:
                # Every worker of a queue hears the message, and the queue must get it once.
                seen = plan.key(layout.ours("relayed", label(queue), sha256(raw).hexdigest()))
                with plan.guard("own", seen, new_id(), _REMEMBER_MILLISECONDS):
                    plan.command("LPUSH", layout.queue(queue).lists[0], raw)
        self._store.run(plan)
        self._heard.clear()
