"""Shared state beside RabbitMQ, where no write to the store is one step with a publish."""

from __future__ import annotations

import json
import logging
from base64 import b64decode, b64encode
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

from potatoq.brokers.rabbitmq.errors import Nacked
from potatoq.brokers.rabbitmq.publisher import Shipment
from potatoq.brokers.rabbitmq.server import PATIENCE
from potatoq.brokers.rabbitmq.wire import Packet
from potatoq.brokers.shared_state import SharedState, Swap
from potatoq.brokers.values import Outgoing, UniqueKey
from potatoq.exceptions import BrokerUnavailable, PublishError
from potatoq.protocol.ids import new_id

if TYPE_CHECKING:
    from potatoq.brokers.rabbitmq.broker import RabbitMQBroker
    from potatoq.brokers.rabbitmq.log_store import LogStore

logger = logging.getLogger(__name__)

_UNSENT = "unsent.1"  # what swaps are about to publish, for whoever finds it after a crash


class RabbitMQState(SharedState):
    def __init__(self, broker: RabbitMQBroker, store: SharedState | LogStore) -> None:
        self._broker, self._store = broker, store
        self._scope = f"amqp:{broker.server.virtual_host}:"  # virtual hosts may share a store

    def now(self) -> float:
        return self._store.now()

    def read(self, space: str) -> dict[str, str]:
        return self._store.read(self._scope + space)

    def write(self, space: str, key: str, value: str | None) -> None:
        self._store.write(self._scope + space, key, value)

    def swap(self, space: str, swaps: Sequence[Swap]) -> list[bool]:
        """A crash between the swap and its messages repeats them, and never loses them."""
        bare = [Swap(swap.key, swap.expected, swap.value) for swap in swaps]
        if not any(swap.publish for swap in swaps):
            return self._store.swap(self._scope + space, bare)
        publisher, intent = self._broker.publisher, new_id()
        publisher.send(Shipment(needs=publisher.shipment(_messages(swaps)).needs))
        self._note_intent(intent, space, swaps)
        applied = self._store.swap(self._scope + space, bare)
        self._publish(intent, space, list(compress(swaps, applied)))
        return applied

    def send_unsent(self) -> None:
        """Publish what a scheduler had swapped in, and then could not send."""
        for intent, text in self.read(_UNSENT).items():
            noted_at, space, swaps = json.loads(text)
            now = self.now()
            taken = Swap(intent, text, json.dumps([now, space, swaps]))
            if now - noted_at < 2 * PATIENCE or not self.swap(_UNSENT, [taken])[0]:
                continue
            records = self.read(space)
            left = [
                (key, expected, [packet])
                for key, expected, packets in swaps
                if records.get(key) != expected
                for packet in packets
                if not self._dispose_of(*packet)
            ]
            self.write(_UNSENT, intent, json.dumps([now, space, left]) if left else None)

    def lead(self, role: str, candidate: str, seconds: float) -> bool:
        return self._store.lead(self._scope + role, candidate, seconds)

    def resign(self, role: str, candidate: str) -> None:
        self._store.resign(self._scope + role, candidate)

    def leader(self, role: str) -> str | None:
        return self._store.leader(self._scope + role)

    def revoke(self, keys: Collection[str], seconds: float) -> None:
        self._store.revoke(keys, seconds)

    def unrevoke(self, keys: Collection[str]) -> None:
        self._store.unrevoke(keys)

    def any_revoked(self, keys: Collection[str]) -> bool:
        return self._store.any_revoked(keys)

    def revoked(self, limit: int) -> list[str]:
        return self._store.revoked(limit)

    def reserve(self, unique: UniqueKey, task_id: str) -> str:
        self._broker.require_store("A unique key (unique_for or idempotency_key)")
        # A key is a role, because a publish that fails must be able to give it back.
        while not self.lead(f"unique:{unique.key}", task_id, unique.seconds):
            if owner := self.leader(f"unique:{unique.key}"):
                return owner
        return task_id

    def unreserve(self, unique: UniqueKey, task_id: str) -> None:
        self.resign(f"unique:{unique.key}", task_id)

    def reopen_gate(self, key: str) -> None:
        self._broker.lines.empty(lambda line: any(gate.key == key for gate in line.gates))

    def _note_intent(self, intent: str, space: str, swaps: Sequence[Swap]) -> None:
        shipment = self._broker.publisher.shipment
        noted = [
            (swap.key, swap.expected, [*map(_as_text, shipment(swap.publish).packets)]) for swap in swaps
        ]
        self.write(_UNSENT, intent, json.dumps([self.now(), space, noted]))

    def _publish(self, intent: str, space: str, swaps: list[Swap]) -> None:
        """Send the messages of applied swaps, and leave in the intent those that may not have gone."""
        pending = _messages(swaps)
        send = partial(self._broker.publisher.publish, timeout=PATIENCE, retry=True)
        try:
            self._broker.send_unique(pending, PATIENCE, send)
        except PublishError as error:
            outage = error.__cause__ if isinstance(error.__cause__, BrokerUnavailable) else None
            if outage or len(pending) > 1:  # a refusal does not say whose it is
                left = [
                    replace(swap, publish=[one for one in swap.publish if one in pending]) for swap in swaps
                ]
                with suppress(BrokerUnavailable):  # then all are sent again
                    self._note_intent(intent, space, left)
            else:
                self.write(_UNSENT, intent, None)
            raise outage or error from None
        self.write(_UNSENT, intent, None)

    def _dispose_of(self, exchange: str, key: str, properties: str, body: str) -> bool:
        """Send a packet of an intent, alone. Return False if its queue may take it later."""
        try:
            self._broker.publisher.send(
                Shipment([Packet(exchange, key, b64decode(properties), b64decode(body))])
            )
        except Nacked as error:
            logger.warning("A scheduled task has to wait: %s", error)
            return False
        except PublishError as error:
            logger.error("A scheduled task cannot be sent: %s", error)
        return True


def _messages(swaps: Sequence[Swap]) -> list[Outgoing]:
    return [outgoing for swap in swaps for outgoing in swap.publish]


def _as_text(packet: Packet) -> list[str]:
    return [
        packet.exchange,
        packet.key,
        b64encode(packet.properties).decode(),
        b64encode(packet.body).decode(),
    ]
