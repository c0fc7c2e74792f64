"""From an exchange and a routing key to queues, through Kombu's binding sets."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from potatoq.brokers.redis.layout import Layout
from potatoq.brokers.redis.link import Command, Link
from potatoq.brokers.redis.plan import Plan
from potatoq.brokers.values import Route
from potatoq.exceptions import PublishError

if TYPE_CHECKING:
    from kombu import Exchange, Queue

_REMEMBERED_ROUTES = 10_000


class Router:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._declared: dict[tuple[str, str], tuple[Queue, ...]] = {}

    def resolve(self, link: Link, route: Route) -> Sequence[str]:
        """Return the queues that a message goes to. A fanout exchange has none: it is a channel."""
        if is_fanout(route):
            return ()
        if self._declared.get((route.exchange, route.routing_key)) != route.declare:
            self._declare(link, route)
        if not route.exchange and route.routing_key:
            return (route.routing_key,)
        queues = self.lookup(link, route.exchange, route.routing_key)
        if not queues and route.declare:
            self._declare(link, route)  # the server may have restarted empty
            queues = self.lookup(link, route.exchange, route.routing_key)
        if not queues:
            raise PublishError(
                f"No queue is bound to the exchange {route.exchange!r} with the routing key "
                f"{route.routing_key!r}, so the task was not sent. Name a queue, or add one to task_queues."
            )
        return queues

    def lookup(self, link: Link, exchange: str, key: str) -> list[str]:
        queues = set()
        for member in link.call("SMEMBERS", self._layout.bindings(exchange)[0]):
            bound_key, _, rest = member.decode().partition(self._layout.separator)
            pattern, _, queue = rest.partition(self._layout.separator)
            if queue and (re.match(pattern, key) if pattern else bound_key == key):
                queues.add(queue)
        return sorted(queues)

    def declarations(self, queues: Iterable[Queue]) -> Iterator[Command]:
        for queue in queues:
            for exchange, key in bindings_of(queue):
                if exchange.type != "fanout":
                    pattern = _topic_pattern(key) if exchange.type == "topic" else ""
                    member = self._layout.separator.join((key, pattern, queue.name))
                    yield from (("SADD", table, member) for table in self._layout.bindings(exchange.name))
            if not queue.auto_delete:
                yield "SADD", self._layout.queues, queue.name

    def _declare(self, link: Link, route: Route) -> None:
        # In a plan, so that a full Redis does not keep a follow-up's task from finishing.
        plan = Plan(self._layout, 0)
        for command in self.declarations(route.declare):
            plan.command(*command)
        if not route.exchange and route.routing_key and not route.declare:
            plan.command("SADD", self._layout.queues, route.routing_key)
        plan.run(link)
        if len(self._declared) >= _REMEMBERED_ROUTES:
            self._declared.clear()
        self._declared[route.exchange, route.routing_key] = route.declare


def is_fanout(route: Route) -> bool:
    return route.exchange_type == "fanout" and bool(route.exchange)


def bindings_of(queue: Queue) -> list[tuple[Exchange, str]]:
    bindings = [queue, *queue.bindings]
    return [(one.exchange, one.routing_key or "") for one in bindings if one.exchange and one.exchange.name]


def _topic_pattern(key: str) -> str:
    # Kombu's own, so that a binding that both sides declare is one member.
    from kombu.transport.virtual.exchange import TopicExchange

    return str(TopicExchange(None).key_to_pattern(key))
