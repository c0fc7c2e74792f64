"""Whether anything is stuck: the queues, who leads beat, and what an operator should be warned of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from potatoq.admin import queues as queue_admin
from potatoq.beat.ledger import ROLE_PREFIX, ROLES
from potatoq.protocol.message import UnreadableMessage

if TYPE_CHECKING:
    from potatoq.admin.workers import WorkerInfo
    from potatoq.app.base import Potatoq
    from potatoq.brokers.contract import Broker


@dataclass(frozen=True)
class QueueStatus:
    """A count of None is one that this broker cannot give."""

    name: str
    ready: int
    running: int | None
    delayed: int | None
    throttled: int | None
    failed: int
    # Seconds for which a ready message has waited. None if none says when it was sent: Celery's do not.
    oldest_age: float | None
    paused: bool
    estimated: tuple[str, ...] = ()  # the names of the counts that are estimates


def queues(app: Potatoq, also: Sequence[str] = ()) -> list[QueueStatus]:
    """Describe every queue that the broker knows, and those in `also`. A backlog adds no cost."""
    broker = app.broker
    paused, now = queue_admin.paused(broker), broker.state.now()
    failed: Counter[str] = Counter()
    for group, count in broker.dead_letters.counts().items():
        failed[group.queue] += count

    def describe(name: str) -> QueueStatus:
        depth, estimated = broker.inspection.glance(name)
        age = _oldest_age(broker, name, now) if depth.ready else None
        counts = (depth.ready, depth.running, depth.delayed, depth.throttled, failed[name])
        return QueueStatus(name, *counts, age, name in paused, estimated)

    return [describe(name) for name in sorted({*broker.inspection.queues(), *failed, *paused, *also})]


def _oldest_age(broker: Broker, queue: str, now: float) -> float | None:
    ages = []
    for raw in broker.inspection.heads(queue):
        with suppress(UnreadableMessage):
            ages.append(broker.decode(raw).waited(now))
    return max((age for age in ages if age is not None), default=None)


def beat_leaders(app: Potatoq) -> dict[str, str | None]:
    """Return the leader, as host:pid:suffix, of each schedule that has ever had one on this broker."""
    state = app.broker.state
    return {role.removeprefix(ROLE_PREFIX): state.leader(role) for role in sorted(state.read(ROLES))}


def warnings(app: Potatoq, found: Sequence[QueueStatus], workers: Sequence[WorkerInfo]) -> Iterator[str]:
    """Name the queues that nobody serves, and those where Celery ignores what Potatoq enforces."""
    limited = _limited_queues(app)
    for queue in found:
        serving = [worker for worker in workers if queue.name in worker.queues]
        if workers and queue.ready and not serving:
            yield f"No worker answers for {queue.name!r}, which has ready messages. Start one with -Q."
        if not (celerys := ", ".join(worker.name for worker in serving if not worker.is_potatoq)):
            continue
        if queue.paused:
            yield f"{queue.name!r} is paused, but Celery workers still take its tasks: {celerys}."
        if queue.throttled or queue.name in limited:
            yield f"{queue.name!r} has cluster-wide limits, which do not bind Celery workers: {celerys}."


def _limited_queues(app: Potatoq) -> set[str]:
    """Return where the tasks with a limit go, as far as that is known without their arguments."""
    stored = app.control.rate_limits()
    names = set()
    for name in {*app.tasks, *stored}:
        task = app.tasks.get(name)
        rate = stored.get(name, task and task.rate_limit)
        if rate or (task and (task.concurrency_limit or task.unique_for or task.idempotency_key)):
            options = {"queue": queue} if (queue := getattr(task, "queue", None)) else {}
            with suppress(Exception):  # an app's router may need the arguments
                names.add(app.amqp.router.route(options, name, task_type=task)["queue"].name)
    return names
