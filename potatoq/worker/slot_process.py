"""The life of a slot's process: its signal handlers, and the app's start and end hooks."""

from __future__ import annotations

import multiprocessing.util
import os
import signal
from types import FrameType
from typing import TYPE_CHECKING

from potatoq import signals
from potatoq.exceptions import SoftTimeLimitExceeded
from potatoq.worker import hooks
from potatoq.worker.board import ACTIVE, CANCELLED, SOFT_DEADLINE, WARNED, Board
from potatoq.worker.children import ATTENTION_SIGNAL, CONTROL_SIGNALS, SLOT_SIGNALS
from potatoq.worker.outcomes import Cancelled
from potatoq.worker.slot import Slot

if TYPE_CHECKING:
    from potatoq.worker.seat import Seat
    from potatoq.worker.supervisor import Supervisor


def run_in_process(worker: Supervisor, seat: Seat) -> int:
    _install_handlers(seat.board)
    # What a multiprocessing child does first. Kombu and SQLAlchemy users reset their pools there.
    multiprocessing.util._finalizer_registry.clear()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    process = multiprocessing.current_process()
    process.name = f"ForkPoolWorker-{seat.number}"  # what Celery's log formats and dashboards expect
    process.index = seat.index  # type: ignore[attr-defined]
    worker.app.log.enter_slot(seat.index + 1)
    signals.worker_process_init.send(sender=None)
    exit_code = 1
    try:
        hooks.around_slot(Slot(worker, seat).work)
        exit_code = 0
    except Cancelled:
        pass
    finally:
        signals.worker_process_shutdown.send(sender=None, pid=os.getpid(), exitcode=exit_code)
    return exit_code


def run_in_thread(worker: Supervisor, seat: Seat) -> int:
    worker.app.set_current()
    Slot(worker, seat).work()
    return 0


def _install_handlers(board: Board) -> None:
    cells = board.cells

    def look_at_board(number: int, _: FrameType | None) -> None:
        if cells[ACTIVE] and cells[CANCELLED] == cells[ACTIVE]:
            cells[CANCELLED] = -cells[ACTIVE]  # once, so that the task's own clean-up can run
            raise Cancelled
        # The deadline is set only in a task's body.
        if number == ATTENTION_SIGNAL and cells[SOFT_DEADLINE] and cells[WARNED] == cells[ACTIVE]:
            cells[SOFT_DEADLINE] = 0
            raise SoftTimeLimitExceeded

    def restore_defaults() -> None:
        for number in SLOT_SIGNALS:
            if signal.getsignal(number) is look_at_board:
                signal.signal(number, signal.SIG_DFL)

    # A handler, not SIG_IGN, which the programs that a task starts would inherit.
    for number in (*CONTROL_SIGNALS, ATTENTION_SIGNAL):
        signal.signal(number, look_at_board)
    os.register_at_fork(after_in_child=restore_defaults)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SLOT_SIGNALS)
