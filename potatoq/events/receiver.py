"""Receiving events."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from kombu.exceptions import ContentDisallowed, DecodeError

from potatoq import current
from potatoq.brokers.broadcast import Topic
from potatoq.exceptions import BrokerUnavailable
from potatoq.protocol.control import body_of
from potatoq.protocol.events import EventFields
from potatoq.protocol.ids import new_id
from potatoq.protocol.message import Message

logger = logging.getLogger(__name__)

_STEP_SECONDS = 1.0  # between looks at `should_stop`, and between tries to reconnect


class EventReceiver:
    """Calls `handlers[type]`, or `handlers["*"]`, with each event.

    It listens through the app's broker. `channel` is there for Celery's signature.
    """

    app: Any = None
    should_stop = False

    def __init__(
        self,
        channel: Any = None,
        handlers: dict[str, Callable[[EventFields], object]] | None = None,
        routing_key: str = "#",
        node_id: str | None = None,
        app: Any = None,
        queue_prefix: str | None = None,
        accept: Iterable[str] | None = None,
    ) -> None:
        self.app = app or self.app or current.app()
        self.handlers = {} if handlers is None else handlers
        self.routing_key, self.node_id = routing_key, node_id or new_id()
        self.queue_prefix = queue_prefix or self.app.conf.event_queue_prefix
        self.clock = self.app.clock
        self._codec = self.app.codec.accepting(accept or [self.app.conf.event_serializer, "json"])

    def capture(self, limit: int | None = None, timeout: float | None = None, wakeup: bool = True) -> None:
        """Handle `limit` messages, or all until `should_stop`. Silence for `timeout` raises TimeoutError."""
        for _ in self.itercapture(limit, timeout, wakeup):
            pass

    def run(self) -> None:
        self.capture()

    def itercapture(
        self, limit: int | None = None, timeout: float | None = None, wakeup: bool = True
    ) -> Iterator[None]:
        with closing(self._messages(timeout, wakeup)) as messages:  # type: ignore[type-var]
            for message in islice(messages, limit or None):
                for event in self._events_in(message):
                    self.process(*self.event_from_message(event))
                yield

    def process(self, type: str, event: EventFields) -> None:
        if handler := self.handlers.get(type) or self.handlers.get("*"):
            handler(event)

    def event_from_message(self, body: EventFields) -> tuple[str, EventFields]:
        # A publisher's clock is not kept in step with the workers', so it says nothing about order.
        if body["type"] == "task-sent" or not isinstance(body.get("clock"), int):
            body["clock"] = self.clock.forward()
        else:
            self.clock.adjust(body["clock"])
        body["local_received"] = time.time()
        return body["type"], body

    def wakeup_workers(self) -> None:
        self.app.control.heartbeat()

    def on_iteration(self) -> None:
        """Called before each wait, at least once a second."""

    def _messages(self, timeout: float | None, wakeup: bool) -> Iterator[Message]:
        topic = Topic("event", self.app.conf.event_exchange)
        queue = f"{self.queue_prefix}.{self.node_id}"
        patience = timeout or math.inf
        deadline = time.monotonic() + patience
        while not self.should_stop:
            try:
                with closing(self.app.broker.broadcast.listen(topic, self.routing_key, queue)) as listener:
                    if wakeup:
                        self.wakeup_workers()
                    while not self.should_stop:
                        self.on_iteration()
                        if message := listener.receive(_next_step(deadline)):
                            yield message
                            deadline = time.monotonic() + patience
            except BrokerUnavailable as error:
                logger.warning("Events are being missed until the broker is back: %s", error)
                time.sleep(_next_step(deadline))

    def _events_in(self, message: Message) -> list[EventFields]:
        try:
            body = body_of(message, self._codec)
        except (ContentDisallowed, DecodeError) as error:
            logger.warning("Skipped an event that cannot be read: %s", error)
            return []
        events = body if isinstance(body, list) else [body]
        return [event for event in events if isinstance(event, dict) and isinstance(event.get("type"), str)]


def _next_step(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("No event arrived in time.")
    return min(left, _STEP_SECONDS)
