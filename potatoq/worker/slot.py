"""A slot: the loop that finishes one task and claims the next, in one round trip."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from potatoq.exceptions import BrokerUnavailable, PublishError
from potatoq.worker import system
from potatoq.worker.attempt import HANG_SECONDS, Attempt
from potatoq.worker.board import (
    ACTIVE,
    AT_MOST_ONCE,
    BEGUN,
    CLAIMED_AT,
    FIRST,
    HARD_DEADLINE,
    IDLE,
    LAST,
    STOP,
    Orders,
)
from potatoq.worker.intake import handle
from potatoq.worker.outages import OUTAGES, Backoff
from potatoq.worker.settlement import settle_unsendable

if TYPE_CHECKING:
    from potatoq.app.task import Task
    from potatoq.brokers.values import Delivery, Settlement
    from potatoq.worker.seat import Seat
    from potatoq.worker.supervisor import Supervisor

logger = logging.getLogger("celery.worker")
T = TypeVar("T")


class Slot:
    def __init__(self, worker: Supervisor, seat: Seat) -> None:
        app, rules = worker.app, worker.rules
        self.worker, self.app, self.hostname = worker, app, worker.hostname
        self.broker, self.codec, self.tasks = app.broker, app.codec, app.tasks
        self.lane, self.cells = seat.lane, seat.board.cells
        self.orders = Orders()
        self.request_fields = {
            "hostname": worker.hostname,
            "called_directly": False,
            "is_eager": False,
            "loglevel": worker.options.loglevel,
            "logfile": worker.options.logfile,
        }
        self.unconfirmed: dict[str, Attempt] = {}  # by token: those with more to do than an ack
        self._seat, self.rules, self._edition = seat, rules, 0
        self._prefetched: deque[Delivery] = deque()
        self._finished: list[Settlement] = []
        self._runs = 0

    def work(self) -> None:
        """Take tasks until told to stop, or until it is time to make way for a fresh process."""
        cells, prefetched, edition = self.cells, self._prefetched, self.worker.bulletin.edition
        woken_by: Sequence[str] = ()
        while not (cells[STOP] or self._is_worn_out()):
            if edition[0] != self._edition:
                self._read_orders()
            if not prefetched:
                if self.lane.queues:
                    self._turn(self.rules.prefetch, woken_by)
                woken_by = () if prefetched else self._rest()
            elif len(self._finished) >= self.rules.ack_batch or self.unconfirmed:
                self._turn(0)
            if prefetched and not cells[STOP]:
                self._begin_next()
        self._hand_back_prefetched()
        self.lane.close()

    def note_start(self, task: Task[..., Any], task_id: str) -> None:
        board = self._seat.board
        board.write_id(task_id)
        board.runs_by_task[self.rules.task_numbers.get(task.name, -1)] += 1
        self.cells[AT_MOST_ONCE] = task.name in self.rules.at_most_once
        self._runs += 1

    @cached_property
    def send_event(self) -> Callable[..., object]:
        return self.worker.event_sender()

    def _begin_next(self) -> None:
        cells = self.cells
        cells[BEGUN] += 1
        # Checked after BEGUN is written: the supervisor hands back what is past BEGUN and this old.
        now = monotonic()
        if self.rules.prefetch > 1 and now - cells[CLAIMED_AT] > self.rules.prefetch_seconds:
            cells[BEGUN] -= 1
            self._hand_back_prefetched()
            return
        cells[AT_MOST_ONCE] = 0
        cells[HARD_DEADLINE] = now + HANG_SECONDS
        cells[ACTIVE] = cells[BEGUN]
        settlement = handle(self, self._prefetched.popleft())
        cells[ACTIVE] = 0
        if settlement:
            self._finished.append(settlement)

    def _turn(self, count: int, woken_by: Sequence[str] = ()) -> None:
        """Finish what is done and claim up to `count` more, however long the broker takes to answer."""
        cells, name, finished = self.cells, self._seat.name, self._finished
        begun = int(cells[BEGUN])
        tokens = [f"{name}:{serial}" for serial in range(begun + 1, begun + 1 + count)]
        if count:
            cells[LAST] = begun + count
        try:
            held, claimed = self.lane.turn(finished, tokens, woken_by)
        except Exception as error:
            held, claimed = self._insist(error, lambda: self.lane.turn(finished, tokens, woken_by))
        cells[FIRST] = begun + 1
        if count:
            cells[CLAIMED_AT] = monotonic()
            cells[LAST] = begun + len(claimed)
            self._prefetched.extend(claimed)
        if self.unconfirmed or False in held:
            self._tidy(held)
        finished.clear()

    def _insist(self, error: Exception, step: Callable[[], T]) -> T:
        """Repeat a step that has failed, until it works."""
        backoff = Backoff("reach the broker from a slot", quiet=isinstance(error, BrokerUnavailable))
        refusals = 0
        while True:
            if not isinstance(error, OUTAGES):
                self._fail_unsendable(error, first_time=not refusals)
                refusals += 1
            time.sleep(backoff.failed(error))
            try:
                return step()
            except Exception as again:
                error = again

    def _fail_unsendable(self, error: Exception, first_time: bool) -> None:
        """Besides the broker's refusal, this may be the error of a header that cannot be encoded."""
        if not (isinstance(error, PublishError) or any(one.follow_ups for one in self._finished)):
            raise error
        for place, settlement in enumerate(self._finished):
            if settlement.follow_ups:
                attempt = self.unconfirmed[settlement.delivery.token]
                self._finished[place] = settle_unsendable(attempt, error, first_time)

    def _tidy(self, held: list[bool]) -> None:
        for settlement, took_effect in zip(self._finished, held, strict=True):
            attempt = self.unconfirmed.pop(settlement.delivery.token, None)
            if not took_effect:
                logger.warning(
                    "A run from queue %r ended without its lease. Its outcome is discarded, unless the "
                    "broker had taken it before a reply was lost.",
                    settlement.delivery.queue,
                )
                continue
            try:
                for step in attempt.outbox.after_finish if attempt else ():
                    step()
            except Exception as error:
                logger.warning("A workflow's counters are left to expire: %s", error)

    def _hand_back_prefetched(self) -> None:
        if self._finished:
            self._turn(0)
        if tokens := [delivery.token for delivery in self._prefetched]:
            try:
                self.lane.release(tokens)
            except OUTAGES as error:
                self._insist(error, lambda: self.lane.release(tokens))
            self._prefetched.clear()
        # Their numbers are not used again, since the supervisor may be releasing them too.
        self.cells[FIRST] = self.cells[LAST] + 1
        self.cells[BEGUN] = self.cells[LAST]

    def _rest(self) -> list[str]:
        self.cells[IDLE] = 1
        self._seat.crew.doorbell.ring()
        queues = self._seat.doorbell.wait()
        self.cells[IDLE] = 0
        return queues

    def _read_orders(self) -> None:
        self._hand_back_prefetched()  # their queue may be cancelled, or one of them revoked
        self._edition, self.orders = self.worker.bulletin.read()
        self.lane.queues = self.orders.queues.get(self._seat.crew.name, ())
        for name, limits in self.orders.time_limits.items():
            self.tasks[name].time_limit, self.tasks[name].soft_time_limit = limits

    def _is_worn_out(self) -> bool:
        rules = self.rules
        if self._runs >= rules.max_tasks:
            reason = f"it has run {self._runs} tasks"
        elif rules.max_memory and self._runs and (used := system.peak_memory()) > rules.max_memory:
            reason = f"it has used {used // 2**20} MiB, and the limit is {rules.max_memory // 2**20} MiB"
        else:
            return False
        logger.info("Replacing a slot's process: %s.", reason)
        return True
