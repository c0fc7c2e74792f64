"""Keeping the leases of live slots, and giving back those of dead ones."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from potatoq.worker.outages import OUTAGES, Backoff
from potatoq.worker.pipes import Doorbell

if TYPE_CHECKING:
    from potatoq.worker.board import Run
    from potatoq.worker.crew import Crew
    from potatoq.worker.seat import Seat


class LeaseKeeper:
    """Runs on a thread of its own, which nothing but the broker can delay."""

    def __init__(self, crews: list[Crew], lease_seconds: float, on_lost: Callable[[Seat, Run], None]) -> None:
        self._crews, self._lease_seconds, self._on_lost = crews, lease_seconds, on_lost
        self._returns: deque[Callable[[], None]] = deque()
        self.doorbell = Doorbell()
        self.renewed_at = time.monotonic()  # when the last renewal that succeeded was sent

    @property
    def has_returned_everything(self) -> bool:
        return not self._returns

    def take_back(self, seat: Seat) -> None:
        """Give the broker all that a slot held when its run or its process ended."""
        consumer = seat.crew.consumer
        counted, uncounted = seat.remains()
        self._returns.extend(partial(consumer.interrupt, token, cause) for token, cause in counted)
        self.release(seat, uncounted)
        self.doorbell.ring()

    def drop_lane(self, seat: Seat) -> None:
        self._returns.append(partial(seat.crew.consumer.drop_lane, seat.lane))

    def release(self, seat: Seat, tokens: list[str]) -> None:
        if tokens:
            self._returns.append(partial(seat.crew.consumer.release, tokens))
            self.doorbell.ring()

    def run(self, closing: threading.Event) -> None:
        interval = self._lease_seconds / 3
        backoff = Backoff("reach the broker", longest=interval / 2)
        due = 0.0
        while not closing.is_set():
            try:
                if time.monotonic() >= due or backoff.failures:
                    self._renew()
                    due = self.renewed_at + interval
                while self._returns and time.monotonic() < due:
                    self._returns[0]()
                    self._returns.popleft()
            except OUTAGES as error:
                closing.wait(backoff.failed(error))
                continue
            backoff.succeeded()
            self.doorbell.wait(due - time.monotonic())

    def _renew(self) -> None:
        sent = time.monotonic()
        for crew in self._crews:
            # Read first: a token that is claimed while the renewal is under way is not a lost one.
            runs = [(seat, seat.board.run()) for seat in crew.seats]
            lost = crew.consumer.renew([token for seat, _ in runs for token in seat.tokens()])
            for seat, run in runs:
                if run and seat.token(run.serial) in lost:
                    self._on_lost(seat, run)
        self.renewed_at = sent
