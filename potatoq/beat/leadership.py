"""The thread that takes and keeps the leader's lease, and does the broker's chores."""

from __future__ import annotations

import os
import socket
import threading
import time
from typing import TYPE_CHECKING, Self

from potatoq.beat import ledger, logger
from potatoq.brokers.grace import Grace
from potatoq.exceptions import BrokerUnavailable
from potatoq.protocol.ids import new_id

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq

LONGEST_ROUND = 1.0  # also how long a free role stays free


class Leadership:
    """Leading only saves work and keeps a subclass's store to one writer. The ledger prevents repeats."""

    def __init__(self, app: Potatoq) -> None:
        self.app = app
        self.role = ledger.space(app)
        self.candidate = f"{socket.gethostname()}:{os.getpid()}:{new_id()[:8]}"
        self.lease = float(app.conf.task_lease_seconds)
        self.stuck_after = max(10 * self.lease, 300)
        self.progress = time.monotonic()  # the main loop sets it
        self.connected_until = 0.0  # until when the broker's last answer counts
        self._held = (0, 0.0)  # the term, and when its lease ends
        self._grace = Grace(self.lease, LONGEST_ROUND)
        self._last_note = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="potatoq-beat-lease", daemon=True)

    @property
    def term(self) -> int | None:
        """A number that changes whenever another may have led in between. None while we do not lead."""
        term, ends = self._held
        return term if time.monotonic() < ends else None

    def is_stuck(self) -> bool:
        return time.monotonic() - self.progress > self.stuck_after

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        try:
            self.app.broker.state.resign(self.role, self.candidate)
        except BrokerUnavailable as error:
            logger.warning("Could not resign, so the next beat waits for the lease to end: %s", error)

    def _loop(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            pause = min(self.lease / 4, LONGEST_ROUND)
            try:
                standing = self._campaign()
                if self._do_chores():
                    pause = 0.0
                self.connected_until = time.monotonic() + self.lease
                self._note(standing)
            except Exception as error:  # whatever it is, the schedule must go on once it is mended
                self.connected_until = 0.0
                self._grace.interrupt()
                self._note(f"Beat cannot use the broker, and keeps trying: {error}")

    def _campaign(self) -> str:
        """Take or keep the lease if we may, and say where we stand."""
        started, state = time.monotonic(), self.app.broker.state
        if self.is_stuck():
            return f"The scheduler has been stuck for {self.stuck_after:g} s. Another beat may lead."
        if state.lead(self.role, self.candidate, self.lease):
            if not self.term:
                state.write(ledger.ROLES, self.role, '{"version": 1}')
            self._held = (self.term or self._held[0] + 1, started + self.lease)
            return f"Leading {self.role!r}."
        self._held = (self._held[0], 0.0)
        return f"Standing by: another beat leads {self.role!r}."

    def _do_chores(self) -> bool:
        return self.app.broker.upkeep(list(self.app.amqp.queues), self._grace.has_passed(time.monotonic()))

    def _note(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            logger.warning("%s", text)
