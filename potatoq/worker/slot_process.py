"""The life of a slot's process: its signal handlers, and the app's start and end hooks."""

from __future__ import annotations

import faulthandler
import multiprocessing.util
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from potatoq import signals
from potatoq.worker import hooks
from potatoq.worker.children import ATTENTION_SIGNAL, CONTROL_SIGNALS, SLOT_SIGNALS
from potatoq.worker.outcomes import Cancelled
from potatoq.worker.prefork import SoleSlot

if TYPE_CHECKING:
    from potatoq.worker.seat import Seat
    from potatoq.worker.shared.pump import Pump
    from potatoq.worker.supervisor import Supervisor

_LEAST_EXIT_SECONDS = 5.0
_STDERR = 2  # `sys.stderr` may be redirected to a logger


def run_in_process(worker: Supervisor, seat: Seat) -> int:
    work: SoleSlot | Pump | None = None
    _install_handlers(lambda number: work.attend(number) if work else None)
    # What a multiprocessing child does first. Kombu and SQLAlchemy users reset their pools there.
    multiprocessing.util._finalizer_registry.clear()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    process = multiprocessing.current_process()
    process.name = f"ForkPoolWorker-{seat.number}"  # what Celery's log formats and dashboards expect
    process.index = seat.index  # type: ignore[attr-defined]
    # A task module may have created another app, to whose broker shared tasks would then publish.
    worker.app.set_current()
    worker.app.set_default()
    worker.app.log.enter_slot(seat.index + 1)
    signals.worker_process_init.send(sender=None)
    exit_code = 1
    try:
        work = _work_of(worker, seat)
        hooks.around_slot(work.work)
        exit_code = 0
    except Cancelled:
        pass
    finally:
        _limit_time_to_exit(worker.app.conf.worker_shutdown_timeout)
        signals.worker_process_shutdown.send(sender=None, pid=os.getpid(), exitcode=exit_code)
    return exit_code


def run_in_thread(worker: Supervisor, seat: Seat) -> int:
    worker.app.set_current()
    SoleSlot(worker, seat).work()
    return 0


def _work_of(worker: Supervisor, seat: Seat) -> SoleSlot | Pump:
    if not seat.is_shared:
        return SoleSlot(worker, seat)
    from potatoq.worker.shared import pump

    return pump.Pump(worker, seat)


def _limit_time_to_exit(seconds: float | None) -> None:
    """A slot is replaced only once it has ended, so a hook that hung would cost the worker that slot."""
    if seconds is not None:
        faulthandler.dump_traceback_later(max(seconds, _LEAST_EXIT_SECONDS), exit=True, file=_STDERR)


def _install_handlers(attend: Callable[[int], None]) -> None:
    def look_at_board(number: int, _: FrameType | None) -> None:
        attend(number)

    def restore_defaults() -> None:
        for number in SLOT_SIGNALS:
            if signal.getsignal(number) is look_at_board:
                signal.signal(number, signal.SIG_DFL)

    # A handler, not SIG_IGN, which the programs that a task starts would inherit.
    for number in (*CONTROL_SIGNALS, ATTENTION_SIGNAL):
        signal.signal(number, look_at_board)
    os.register_at_fork(after_in_child=restore_defaults)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SLOT_SIGNALS)
