"""The tasks that a worker holds or has delayed, as Celery's `inspect` describes them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kombu.exceptions import ContentDisallowed, DecodeError

from potatoq.brokers.contract import Capability
from potatoq.protocol.message import UnreadableMessage
from potatoq.protocol.serialization import JSON
from potatoq.protocol.tasks import header_fields, read_call
from potatoq.worker.board import BEGUN, LAST

if TYPE_CHECKING:
    from potatoq.worker.supervisor import Supervisor

Fields = dict[str, Any]

MAX_SCHEDULED = 1000
# The supervisor must not run an app's decoder, nor one that could keep it from renewing leases.
# Of any other body than a small one in plain JSON, it shows the reprs in the headers.
MAX_DECODED_BYTES = 64 * 1024


def active(worker: Supervisor) -> Iterator[tuple[Fields, Fields]]:
    """Yield each running task's fields, and the details of its run."""
    running = worker.running()
    for crew in worker.crews:
        runs = {seat.token(run.serial): (seat, run) for seat, run in running if seat.crew is crew}
        for delivery in crew.consumer.peek(runs) if runs else ():
            seat, run = runs[delivery.token]
            # Late acks notwithstanding, monitors take `acknowledged` to mean that it has started.
            details = {
                "time_start": _wall_time(run.started_at),
                "acknowledged": True,
                "worker_pid": seat.child.pid,
            }
            if fields := fields_of(worker, delivery.raw):
                fields["delivery_info"]["redelivered"] |= bool(delivery.interrupted_runs)
                yield fields, details


def reserved(worker: Supervisor) -> Iterator[Fields]:
    for crew in worker.crews:
        tokens = [seat.token(serial) for seat in crew.seats for serial in seat.board.serials(BEGUN, LAST)[1:]]
        for delivery in crew.consumer.peek(tokens) if tokens else ():
            if fields := fields_of(worker, delivery.raw):
                yield fields


def delayed(worker: Supervisor, queues: list[str]) -> Iterator[tuple[float, Fields]]:
    """Yield the due time and fields of the tasks that are due soonest."""
    broker = worker.app.broker
    if queues and Capability.LIST_DELAYED in broker.capabilities:
        for entry in broker.inspection.delayed(queues, MAX_SCHEDULED):
            if fields := fields_of(worker, entry.raw):
                yield entry.due, fields


def fields_of(worker: Supervisor, raw: bytes) -> Fields | None:
    try:
        message = worker.app.broker.decode(raw)
    except UnreadableMessage:
        return None
    plain = message.content_type == JSON and not message.headers.get("compression")
    if plain and len(message.body) <= MAX_DECODED_BYTES:
        with suppress(ContentDisallowed, DecodeError, UnreadableMessage):
            return read_call(message, worker.app.codec).fields
    fields = header_fields(message)
    return fields | {"id": message.task_id, **_shown_arguments(fields)}


def describe(worker: Supervisor, fields: Fields, run: Fields | None = None, safe: bool = False) -> Fields:
    return {
        "id": fields["id"],
        "name": fields.get("shadow") or fields.get("task"),
        "type": fields.get("task"),
        **(_shown_arguments(fields) if safe else {"args": fields["args"], "kwargs": fields["kwargs"]}),
        "hostname": worker.hostname,
        "delivery_info": fields["delivery_info"],
        **(run or {"time_start": None, "acknowledged": False, "worker_pid": None}),
    }


def _shown_arguments(fields: Fields) -> Fields:
    return {"args": fields.get("argsrepr") or "", "kwargs": fields.get("kwargsrepr") or ""}


def _wall_time(monotonic: float) -> float:
    return time.time() - (time.monotonic() - monotonic)
