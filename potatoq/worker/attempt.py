"""One delivery of one task, from the moment it is decoded to its settlement."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from potatoq.brokers.outbox import Outbox
from potatoq.exceptions import BackendError, BrokerUnavailable
from potatoq.worker.board import HARD_DEADLINE
from potatoq.worker.outages import Backoff

if TYPE_CHECKING:
    from potatoq.app.context import Context
    from potatoq.app.task import Task
    from potatoq.brokers.values import Delivery
    from potatoq.protocol.message import Message
    from potatoq.worker.slot import Slot

T = TypeVar("T")


class Attempt:
    __slots__ = ("delivery", "message", "name", "outbox", "request", "runtime", "slot", "task")

    def __init__(self, slot: Slot, delivery: Delivery, message: Message, request: Context, name: str) -> None:
        self.slot, self.delivery, self.message, self.request = slot, delivery, message, request
        self.name = name
        self.task: Task[..., Any] | None = slot.tasks.get(name)
        self.runtime = 0.0
        self.outbox = request._outbox = Outbox(slot.broker)
        request._attempt = delivery.claimed_at
        request._first_attempt = not (delivery.interrupted_runs or request.retries)

    @property
    def backend(self) -> Any:
        return (self.task or self.slot.app).backend

    @property
    def ignores_result(self) -> bool:
        """Whether a success goes unrecorded. The message's choice beats the task's."""
        choice = self.request.__dict__.get("ignore_result")
        return bool(self.task and self.task.ignore_result) if choice is None else bool(choice)

    def patiently(self, action: str, step: Callable[[], T]) -> T:
        """Repeat a step until its server answers. The lease is renewed meanwhile."""
        cells, backoff = self.slot.cells, None
        while True:
            try:
                return step()
            except (BrokerUnavailable, BackendError) as error:
                backoff = backoff or Backoff(action)
                pause = backoff.failed(error)
            cells[HARD_DEADLINE] = 0  # an outage is not the task's fault
            time.sleep(pause)
