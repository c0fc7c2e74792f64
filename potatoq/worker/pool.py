"""Keeping the right number of slots alive. Only the supervisor's main thread changes a pool."""

from __future__ import annotations

import itertools
import logging
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from potatoq.worker.board import LAST
from potatoq.worker.seat import Seat

if TYPE_CHECKING:
    from potatoq.worker.children import Child
    from potatoq.worker.crew import Crew
    from potatoq.worker.supervisor import Supervisor

logger = logging.getLogger("celery.worker")

_CRASH_PAUSE_SECONDS = 1.0  # after a process that died without claiming anything
_SPARE_SECONDS = 30.0  # how long an autoscaled slot may idle


class Pool:
    def __init__(self, worker: Supervisor, start_child: Callable[[Seat], Child]) -> None:
        self._worker, self._start_child = worker, start_child
        self._numbers = itertools.count(1)
        self._runs_of_ended: Counter[str] = Counter()
        self._paused_until = 0.0
        self.autoscale = worker.options.autoscale

    @property
    def seats(self) -> list[Seat]:
        return [seat for crew in self._worker.crews for seat in crew.seats]

    @property
    def size(self) -> int:
        return sum(crew.size for crew in self._worker.crews)

    def runs_by_task(self) -> Counter[str]:
        return sum(map(self._runs_of, self.seats), self._runs_of_ended)

    def resize(self, change: int) -> None:
        """Add or remove slots of the first crew. A busy slot finishes its task before it goes."""
        crew = self._worker.crews[0]
        if crew.size + change < 1:
            raise ValueError(f"Cannot remove {-change} of {crew.size} slots: one must be left.")
        crew.size += change

    def restart(self) -> None:
        for seat in self.seats:
            seat.stop()

    def reap(self) -> None:
        for seat in self.seats:
            code = seat.child.exit_code()
            if code is None:
                continue
            seat.crew.seats = tuple(other for other in seat.crew.seats if other is not seat)
            self._runs_of_ended += self._runs_of(seat)
            if code or seat.board.run():
                # Before the message is offered again, so that two runs never overlap.
                seat.child.kill_descendants()
                self._note_crash(seat, code)
            self._worker.leases.take_back(seat)

    def staff(self, now: float) -> None:
        """Start and stop slots until each crew has its size."""
        if self.autoscale:
            self._scale(self._worker.crews[0], *self.autoscale, now)
        for crew in self._worker.crews:
            staying = [seat for seat in crew.seats if not seat.stopping]
            staying.sort(key=lambda seat: seat.board.run() is None)
            for seat in staying[crew.size :]:
                seat.stop()
            while len(crew.seats) < crew.size and now >= self._paused_until:
                self._start(crew)

    def _start(self, crew: Crew) -> None:
        taken = {seat.index for seat in self.seats}
        index = next(index for index in itertools.count() if index not in taken)
        try:
            # The last counter is for tasks that are registered after the worker has started.
            seat = Seat(crew, next(self._numbers), index, len(self._worker.rules.task_numbers) + 1)
            seat.child = self._start_child(seat)
        except OSError as error:
            logger.error("Cannot start a slot: %s", error)
            self._paused_until = time.monotonic() + _CRASH_PAUSE_SECONDS
        else:
            crew.seats += (seat,)

    def _scale(self, crew: Crew, least: int, most: int, now: float) -> None:
        """Keep one slot ready beyond those at work."""
        idle = crew.idle_seats()
        if len(crew.seats) == crew.size and all(seat.board.run() for seat in crew.seats):
            crew.size += 1
        elif len(idle) > 1 and now - idle[-1].busy_at > _SPARE_SECONDS:
            crew.size -= 1
        crew.size = max(least, 1, min(most, crew.size))

    def _note_crash(self, seat: Seat, code: int) -> None:
        if not seat.board.cells[LAST]:
            self._paused_until = time.monotonic() + _CRASH_PAUSE_SECONDS
        run = seat.board.run()
        if run and seat.verdict and seat.verdict.serial == run.serial:
            return  # our own doing, and logged then
        how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        during = f" while it ran task {run.task_id!r}" if run and run.task_id else ""
        logger.error("Slot process %d %s%s.", seat.child.pid, how, during)

    def _runs_of(self, seat: Seat) -> Counter[str]:
        counts = zip(self._worker.rules.task_numbers, seat.board.runs_by_task, strict=False)
        return Counter({name: count for name, count in counts if count})
