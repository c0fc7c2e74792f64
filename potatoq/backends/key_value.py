"""Backends that keep each record as one encoded value, under Celery's key."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from kombu.exceptions import EncodeError
from kombu.utils.encoding import bytes_to_str

from potatoq import current, states
from potatoq.backends.base import Backend
from potatoq.brokers.outbox import Outbox, open_outbox
from potatoq.brokers.values import StoredResult
from potatoq.exceptions import BackendError
from potatoq.protocol import results
from potatoq.protocol.results import Record
from potatoq.protocol.tasks import is_text
from potatoq.utils.installed import celery_is_before

logger = logging.getLogger(__name__)

PLAIN_VALUE = ""  # the state of a value that is no task's record


class Attempt(NamedTuple):
    """Which run of a task writes a record."""

    claimed_at: float
    is_first: bool  # no earlier run can exist, so there is nobody to fence off


class KeyValueBackend(Backend):
    """A subclass provides `mget`, `write` and `delete`."""

    supports_autoexpire = True
    joins_finish = True  # where the store is also the broker's
    task_keyprefix = "celery-task-meta-"
    group_keyprefix = "celery-taskset-meta-"

    def __init__(self, app: Any, beside_broker: bool = False, **options: Any) -> None:
        super().__init__(app, **options)
        conf = app.conf
        self.transport_options: dict[str, Any] = dict(conf.get("result_backend_transport_options") or {})
        if beside_broker:
            self.transport_options = {**app.broker.config.transport_options, **self.transport_options}
        prefix = self.transport_options.get("global_keyprefix") or ""
        # Before 5.5, Celery adds a separator even to a prefix that ends in one.
        if prefix and (prefix[-1] not in ":_-." or (app.defaults.like_celery and celery_is_before(5, 5))):
            prefix += "_"
        self.global_keyprefix: str = prefix
        self.task_keyprefix = self.global_keyprefix + self.task_keyprefix
        self.group_keyprefix = self.global_keyprefix + self.group_keyprefix
        self.extended: bool = conf.result_extended
        own = conf.get("result_failure_expires")
        self.failure_expires: float | None = self.expires if own is None else self.prepare_expires(own)
        self.chord_expires: float | None = self.prepare_expires(conf.get("result_chord_expires"))
        self.tracks_queued = app.defaults.tracks_queued

    def mget(self, keys: Sequence[str]) -> list[Any]:
        """Return each key's value, or None."""
        raise NotImplementedError

    def write(self, records: Sequence[StoredResult], attempt: Attempt | None = None) -> None:
        """Store records and tell their waiters.

        A SUCCESS is never replaced, and a QUEUED record only fills an empty key. A store that can,
        refuses an attempt that is older than one which has written before.
        """
        raise NotImplementedError

    def delete(self, key: str) -> None:
        raise NotImplementedError

    def get(self, key: str | bytes) -> Any:
        return self.mget([bytes_to_str(key)])[0]

    def set(self, key: str | bytes, value: str | bytes) -> None:
        payload = value if isinstance(value, bytes) else str(value).encode()
        self.write([StoredResult(bytes_to_str(key), payload, PLAIN_VALUE, self.expires)])

    def task_key(self, task_id: str) -> str:
        if not task_id:
            raise ValueError(f"A task id must not be empty, and this one is {task_id!r}.")
        key = f"{self.task_keyprefix}{task_id}"
        if not is_text(key):  # refused here, or the finish that carries it would fail
            raise ValueError(f"A task id must be Unicode text, and this one is {task_id!r}.")
        return key

    def group_key(self, group_id: str, suffix: str = "") -> str:
        if not group_id:
            raise ValueError(f"A group id must not be empty, and this one is {group_id!r}.")
        return f"{self.group_keyprefix}{group_id}{suffix}"

    def get_key_for_task(self, task_id: str, key: str = "") -> bytes:
        return (self.task_key(task_id) + key).encode()

    def get_key_for_group(self, group_id: str, key: str = "") -> bytes:
        return self.group_key(group_id, key).encode()

    def mark_as_queued(self, task_ids: Sequence[str], delay: float = 0) -> None:
        if not self.tracks_queued:
            return
        lifetime = self.expires and self.expires + max(delay, 0)
        records = []
        for task_id in task_ids:
            payload = self.encode(results.new_record(task_id, states.QUEUED, None, None, None))
            records.append(StoredResult(self.task_key(task_id), payload, states.QUEUED, lifetime))
        if outbox := open_outbox.get():
            outbox.after_finish.append(partial(self._write_queued, records))
        else:
            self._write_queued(records)

    def _write_queued(self, records: Sequence[StoredResult]) -> None:
        try:
            self.write(records)
        except BackendError as error:
            # The broker has the tasks, so an error here would make the caller send them twice.
            logger.warning("Published tasks will show as UNKNOWN until they start: %s", error)

    def _stage(
        self, outbox: Outbox, task_id: str, result: Any, state: str, traceback: str | None, request: Any
    ) -> Record:
        record, stored = self._prepare(task_id, result, state, traceback, request)
        if self.joins_finish and self.store_id is not None and self.store_id == outbox.broker.store_id:
            outbox.results.append(stored)
        else:
            outbox.before_finish.append(partial(self.write, [stored], _attempt(task_id, request)))
        return record

    def _unstage(self, outbox: Outbox, task_id: str) -> None:
        outbox.results[:] = [stored for stored in outbox.results if stored.key != self.task_key(task_id)]
        super()._unstage(outbox, task_id)

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        **_: Any,
    ) -> Any:
        _record, stored = self._prepare(task_id, result, state, traceback, request)
        self.write([stored], _attempt(task_id, request))
        return result

    def _prepare(
        self, task_id: str, result: Any, state: str, traceback: str | None, request: Any
    ) -> tuple[Record, StoredResult]:
        record = results.new_record(str(task_id), state, result, traceback, request)
        if self.extended and request is not None:
            record, payload = self._encode_extended(record, request)
        else:
            payload = self.encode(record)
        return record, StoredResult(self.task_key(task_id), payload, state, self._lifetime(state, request))

    def _encode_extended(self, record: Record, request: Any) -> tuple[Record, bytes]:
        # The record's own fields come first, and win over a stamp of the same name.
        record = record | results.extended_fields(request) | record
        if not getattr(self.app.tasks.get(record["name"]), "keep_failed_arguments", True):
            record["args"] = record["kwargs"] = None
        try:
            return record, self.encode(record)
        except EncodeError:
            # The arguments came in a richer format than results use, which is no fault of the run.
            record["args"] = getattr(request, "argsrepr", None)
            record["kwargs"] = getattr(request, "kwargsrepr", None)
            return record, self.encode(record)

    def _lifetime(self, state: str, request: Any) -> float | None:
        lifetime: float | None = self.failure_expires if state == states.FAILURE else self.expires
        if lifetime != self.chord_expires and getattr(request, "chord", None):
            return lifetime and self.chord_expires and max(lifetime, self.chord_expires)
        return lifetime

    def read_records(self, task_ids: Sequence[str]) -> list[Record]:
        payloads = self.mget([self.task_key(task_id) for task_id in task_ids])
        return [self._record_from(payload) for payload in payloads]

    def _get_task_meta_for(self, task_id: str) -> Record:
        return self._record_from(self.get(self.task_key(task_id)))

    def _record_from(self, payload: bytes | None) -> Record:
        if payload:
            return self.decode_result(payload)
        return {"status": states.UNKNOWN if self.tracks_queued else states.PENDING, "result": None}

    def _forget(self, task_id: str) -> None:
        self.delete(self.task_key(task_id))

    def _save_group(self, group_id: str, result: Any) -> None:
        payload = self.encode({"result": result.as_tuple()})
        lifetime = self.expires and self.chord_expires and max(self.expires, self.chord_expires)
        self.write([StoredResult(self.group_key(group_id), payload, PLAIN_VALUE, lifetime)])

    def _restore_group(self, group_id: str) -> Record | None:
        meta: Record | None = self.decode(self.get(self.group_key(group_id)))
        return meta

    def _delete_group(self, group_id: str) -> None:
        self.delete(self.group_key(group_id))


def _attempt(task_id: str, request: Any) -> Attempt | None:
    """Return the run that is writing, if the record is that run's own."""
    request = request or current.request()
    claimed_at = getattr(request, "_attempt", None)
    if claimed_at is None or request.id != task_id:
        return None
    return Attempt(claimed_at, getattr(request, "_first_attempt", False))
