"""The messages that a worker has been sent and has not acknowledged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from potatoq.brokers.rabbitmq import wire
from potatoq.brokers.rabbitmq.channels import Channel
from potatoq.brokers.rabbitmq.link import Frame
from potatoq.brokers.rabbitmq.properties import decode_properties
from potatoq.brokers.values import Delivery, Interruption
from potatoq.protocol.message import UnreadableMessage

_DETOURS = (b"potatoq.", b"celery_delayed")
_TRIP_HEADER = wire.TRIP_HEADER.encode()
_CAUSES = {cause.value: cause for cause in Interruption}


@dataclass(slots=True, eq=False)
class Held:
    """Its channel is its fence: once that has closed, the message is somebody else's."""

    channel: Channel
    tag: int
    queue: str
    raw: bytes
    trip: wire.Trip = wire.FIRST_TRIP
    uncounted: bool = False  # it was redelivered, and only a copy can remember that
    must_stay: bool = False  # no copy of it can be published
    claimed_at: float = 0.0
    until: float = 0.0  # when its lease ends, or its wait for a slot
    announced_at: float = 0.0
    permits: tuple[str, ...] = ()  # the keys of the concurrency gates that it has passed

    @staticmethod
    def of(channel: Channel, frame: Frame, queue: str) -> Held:
        tag, redelivered, origin = frame.delivery()
        if channel.source != queue or origin.startswith(_DETOURS, 1):
            origin = wire.origin("", queue)  # a retry goes where its task seems to have come from
        held = Held(channel, tag, queue, wire.pack(origin, frame.properties, frame.body))
        if redelivered or _TRIP_HEADER in frame.properties:
            held._read_trip(frame.properties, redelivered)
        return held

    def interrupt(self, cause: Interruption, times: int = 1) -> None:
        self.trip = self.trip._replace(runs=self.trip.runs + times, cause=cause.value)

    def doubt(self) -> None:
        """A copy may have been published, so a task that must not run twice must not run from this one."""
        if not self.trip.runs:
            self.interrupt(Interruption.LEASE_EXPIRED)

    def for_lane(self) -> tuple[Any, ...]:
        return self.queue, self.raw, self.claimed_at, *self.trip

    def _read_trip(self, properties: bytes, redelivered: bool) -> None:
        try:
            headers = decode_properties(properties).get("application_headers") or {}
        except UnreadableMessage:
            return  # a slot will bury it
        self.trip = wire.trip_of(headers)
        if redelivered:
            count = headers.get("x-delivery-count")  # which only a quorum queue keeps
            times = count if isinstance(count, int) and count > 0 else 0
            self.uncounted = not times
            self.interrupt(Interruption.LEASE_EXPIRED, times or 1)


def delivery_of(token: str, fields: tuple[Any, ...]) -> Delivery:
    """Read what `Held.for_lane` gave. The receipt is the ticket of a delayed task."""
    queue, raw, claimed_at, runs, cause, ticket, expedited = fields
    return Delivery(token, queue, raw, claimed_at, None, runs, _CAUSES.get(cause), expedited, ticket)


def trip_of(delivery: Delivery) -> wire.Trip:
    """Return what a copy of a delivery must remember."""
    return wire.Trip(delivery.interrupted_runs, delivery.interruption, None, delivery.expedited)
