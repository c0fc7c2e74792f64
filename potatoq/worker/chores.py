"""What every worker does for the cluster, once a second."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from potatoq.brokers.shared_state import PAUSED_QUEUES, RATE_LIMITS
from potatoq.worker.outages import OUTAGES, Backoff

if TYPE_CHECKING:
    from potatoq.worker.supervisor import Supervisor

_INTERVAL = 1.0


def do_chores(worker: Supervisor, closing: threading.Event) -> None:
    backoff = Backoff("do the broker's upkeep")
    reachable_since = last_round = time.monotonic()
    while not closing.is_set():
        now = time.monotonic()
        if backoff.failures or now - last_round > worker.rules.lease_seconds + _INTERVAL:
            reachable_since = now
        last_round = now
        # After an outage every lease looks expired. Their workers get one lease to renew them.
        recover = now - reachable_since > worker.rules.lease_seconds
        try:
            queues = [name for crew in worker.crews for name in list(crew.queues)]
            more = worker.app.broker.upkeep(queues, recover)
            read_standing_orders(worker)
        except OUTAGES as error:
            closing.wait(backoff.failed(error))
            continue
        backoff.succeeded()
        closing.wait(0 if more else _INTERVAL)


def read_standing_orders(worker: Supervisor) -> None:
    """Follow the pauses and rate limits that operators have stored."""
    state = worker.app.broker.state
    worker.steering.follow(paused=set(state.read(PAUSED_QUEUES)), rate_limits=state.read(RATE_LIMITS))
