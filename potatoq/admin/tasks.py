"""Where one task is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from potatoq import states
from potatoq.admin import delayed, payloads
from potatoq.protocol.message import UnreadableMessage
from potatoq.protocol.serialization import PICKLE
from potatoq.protocol.tasks import timestamp
from potatoq.utils.printable import mask_passwords

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq
    from potatoq.brokers.contract import Broker

# Of each queue. No broker indexes its ready messages by id.
READY_SEARCHED = 1000


class Place(StrEnum):
    RUNNING = "running"
    RESERVED = "reserved"
    READY = "ready"
    DELAYED = "delayed"
    FAILED = "failed"


@dataclass(frozen=True)
class Sighting:
    place: Place
    task: str
    queue: str
    at: float | None = None  # when it started, is due, or failed
    worker: str | None = None
    position: int | None = None  # in its queue, from 1
    error: str | None = None
    letter_id: str | None = None


@dataclass(frozen=True)
class Whereabouts:
    id: str
    sightings: list[Sighting]  # several if, say, a task that failed was sent again under its id
    state: str | None  # as the result backend has it; None if it has no record that can be read safely
    revoked: bool
    unsearched: list[str]  # a phrase for each place where it could be without being seen

    @property
    def is_known(self) -> bool:
        return bool(self.sightings or self.state or self.revoked)


def locate(app: Potatoq, task_id: str, timeout: float = 1.0) -> Whereabouts:
    """Look in the order in which a task travels, so that one which moves on meanwhile is still seen.

    A `timeout` of 0 asks no worker.
    """
    broker = app.broker
    names = broker.inspection.queues()
    sightings = [*_delayed(broker, names, task_id), *_ready(broker, names, task_id)]
    if timeout and not sightings:
        sightings += _at_workers(app, task_id, timeout)
    unsearched = [] if sightings else list(_unsearched(broker, names))
    sightings += _failed(broker, task_id)
    return Whereabouts(
        task_id, sightings, _state(app, task_id), broker.state.any_revoked([task_id]), unsearched
    )


def _delayed(broker: Broker, queues: list[str], task_id: str) -> Iterator[Sighting]:
    for entry in broker.inspection.find_delayed(queues, task_id):
        if (task := delayed.describe(broker, entry)).id == task_id:
            yield Sighting(Place.DELAYED, task.task, task.queue, task.due)


def _ready(broker: Broker, queues: list[str], task_id: str) -> Iterator[Sighting]:
    for queue in queues:
        for position, raw in enumerate(broker.inspection.ready(queue, READY_SEARCHED), 1):
            with suppress(UnreadableMessage):
                if (message := broker.decode(raw)).task_id == task_id:
                    yield Sighting(Place.READY, payloads.task_name(message), queue, position=position)


def _at_workers(app: Potatoq, task_id: str, timeout: float) -> Iterator[Sighting]:
    for worker, answer in (app.control.inspect(timeout=timeout).query_task(task_id) or {}).items():
        phase, request = answer.get(task_id) or ("scheduled", {})
        if phase != "scheduled":
            yield _held(worker, Place.RUNNING if phase == "active" else Place.RESERVED, request)
            return
    # Only this answer says when a task that Celery holds is due.
    if app.broker.inspection.celerys_hold_limit():
        for worker, entries in (app.control.inspect(timeout=timeout).scheduled(safe=True) or {}).items():
            for entry in entries if isinstance(entries, list) else ():
                if entry["request"]["id"] == task_id:
                    due = timestamp("eta", entry["eta"]) if entry.get("eta") else None
                    yield _held(worker, Place.DELAYED, entry["request"] | {"time_start": due})


def _held(worker: str, place: Place, request: dict[str, Any]) -> Sighting:
    queue = (request.get("delivery_info") or {}).get("routing_key") or ""
    return Sighting(place, str(request.get("type")), queue, request.get("time_start"), worker)


def _failed(broker: Broker, task_id: str) -> Iterator[Sighting]:
    for letter in broker.dead_letters.find(task_id):
        error = mask_passwords(f"{letter.reason}: {letter.error}")
        yield Sighting(
            Place.FAILED, letter.task, letter.queue, letter.failed_at, letter.worker, None, error, letter.id
        )


def _state(app: Potatoq, task_id: str) -> str | None:
    backend = app.backend
    if not backend.enabled or backend.content_type == PICKLE:
        return None
    state: str = backend.get_state(task_id)
    return None if state in (states.PENDING, states.UNKNOWN) else state


def _unsearched(broker: Broker, queues: list[str]) -> Iterator[str]:
    for queue in queues:
        depth, _ = broker.inspection.glance(queue)
        listed = READY_SEARCHED if depth.running is not None else 0  # RabbitMQ shows no ready message
        if depth.ready > listed:
            yield f"{depth.ready - listed:,} of the ready messages of {queue!r}"
        if depth.throttled:
            yield f"the {depth.throttled:,} messages of {queue!r} that wait for a limit"
        if depth.delayed is None:
            yield f"the delayed messages of {queue!r}"
