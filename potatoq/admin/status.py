"""Whether anything is stuck: the queues, who leads beat, and what an operator should be warned of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from potatoq.admin.workers import shared_names
from potatoq.beat.ledger import ROLE_PREFIX, ROLES
from potatoq.brokers.queue_status import QueueStatus as QueueStatus
from potatoq.brokers.queue_status import read_queues

if TYPE_CHECKING:
    from potatoq.admin.workers import WorkerInfo
    from potatoq.app.base import Potatoq


def queues(app: Potatoq, also: Sequence[str] = ()) -> list[QueueStatus]:
    """Describe every queue that the broker knows, and those in `also`."""
    return read_queues(app.broker, also, and_others=True)


def beat_leaders(app: Potatoq) -> dict[str, str | None]:
    """Return the leader, as host:pid:suffix, of each schedule that has ever had one on this broker."""
    state = app.broker.state
    return {role.removeprefix(ROLE_PREFIX): state.leader(role) for role in sorted(state.read(ROLES))}


def warnings(app: Potatoq, found: Sequence[QueueStatus], workers: Sequence[WorkerInfo]) -> Iterator[str]:
    """Name namesakes, the queues that nobody serves, and those where Celery ignores what Potatoq enforces."""
    for name in shared_names(workers):
        yield f"Several workers are named {name}, so an order for one reaches all. Name each with -n."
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
