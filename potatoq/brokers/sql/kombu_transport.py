"""Lets a producer that still runs Celery publish to a SQL broker. It cannot consume.

broker_transport = "potatoq.brokers.sql.kombu_transport:Transport"
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from kombu import Exchange, Queue
from kombu.transport import virtual

from potatoq.brokers.broadcast import Topic
from potatoq.brokers.sql.broker import SqlBroker
from potatoq.brokers.values import BrokerConfig, Outgoing, Route
from potatoq.exceptions import BrokerUnavailable, ImproperlyConfigured, PublishError
from potatoq.protocol.message import Message

_EVENT_EXCHANGE = "celeryev"


class Channel(virtual.Channel):  # type: ignore[misc]
    def basic_publish(self, message: dict[str, Any], exchange: str, routing_key: str, **_: Any) -> None:
        broker: SqlBroker = self.connection.broker
        body, encoding = message["body"], message["content-encoding"]
        data = body.encode() if isinstance(body, str) else body
        ours = Message(data, message["content-type"], encoding, message["headers"], message["properties"])
        if exchange.endswith(".pidbox"):
            broker.broadcast.send(Topic("control", exchange), "", ours)
        elif exchange == _EVENT_EXCHANGE:
            broker.broadcast.send(Topic("event", exchange), routing_key, ours)
        else:
            # Kombu does the retrying, by the app's own policy.
            broker.publish(
                [Outgoing(ours, self._route(exchange, routing_key))], broker.config.connect_timeout, False
            )

    def _route(self, exchange: str, routing_key: str) -> Route:
        if not exchange:
            return Route("", routing_key)
        declared = self.state.exchanges.get(exchange, {})
        source = Exchange(exchange, declared.get("type", "direct"))
        # A producer's own copy of a broadcast queue has no worker.
        table = () if source.type == "fanout" else declared.get("table", ())
        return Route(
            exchange, routing_key, source.type, tuple(Queue(name, source, key) for key, _, name in table)
        )

    def basic_consume(self, *_: Any, **__: Any) -> None:
        raise ImproperlyConfigured(
            "Celery can only publish to a Potatoq SQL broker. Run workers, and commands that wait for a "
            "reply, with `potatoq` in place of `celery`."
        )

    basic_get = _purge = basic_consume


class Transport(virtual.Transport):  # type: ignore[misc]
    Channel = Channel
    can_parse_url = True
    driver_type = "sql"
    driver_name = "potatoq"
    implements = virtual.Transport.implements.extend(exchange_type=frozenset(["direct", "topic", "fanout"]))
    connection_errors = (*virtual.Transport.connection_errors, BrokerUnavailable, PublishError)

    @cached_property
    def broker(self) -> SqlBroker:
        client = self.client
        return SqlBroker(
            BrokerConfig(client.hostname, client.transport_options, connect_timeout=client.connect_timeout)
        )

    def close_connection(self, connection: Any) -> None:
        super().close_connection(connection)
        self.broker.close()
