"""`rpc://`: each state of a task is a message to the process that sent it. Nothing is stored."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, NoReturn

from kombu import Queue
from kombu.exceptions import ContentDisallowed, DecodeError

from potatoq import current, states
from potatoq.backends.base import Backend
from potatoq.backends.waiting import Updates, Watch
from potatoq.brokers.rabbitmq import topology, wire
from potatoq.brokers.rabbitmq.broker import RabbitMQBroker
from potatoq.brokers.rabbitmq.link import MAIN, Link
from potatoq.brokers.rabbitmq.publisher import Shipment
from potatoq.brokers.rabbitmq.server import PATIENCE
from potatoq.exceptions import BackendError, BrokerUnavailable, ImproperlyConfigured, PublishError
from potatoq.protocol import results
from potatoq.protocol.message import Message, UnreadableMessage
from potatoq.protocol.results import Record

MAX_RECORDS = 100_000  # that a process remembers
_PREFETCH = 1000
_SHARE_SECONDS = 0.02  # how long one thread reads for all, before another may


class RPCBackend(Backend):
    persistent = False
    supports_autoexpire = True

    def __init__(self, app: Any, **options: Any) -> None:
        super().__init__(app, **{**options, "url": "rpc://"})
        if not isinstance(app.broker, RabbitMQBroker):
            raise ImproperlyConfigured(
                "The result backend rpc:// needs an amqp:// broker. Set result_backend to a Redis or SQL URL."
            )
        self.broker: RabbitMQBroker = app.broker
        self._delivery_mode = 2 if app.conf.result_persistent else 1
        self._own_inbox = _Inbox(self)

    @property
    def reply_queue(self) -> Queue:
        """The process's queue. It outlives a lost connection, and goes once it has long been unused."""
        return self._inbox.queue

    @property
    def _inbox(self) -> _Inbox:
        if self._own_inbox.pid != os.getpid():
            self._own_inbox = _Inbox(self)
        return self._own_inbox

    def read_records(self, task_ids: Sequence[str]) -> list[Record]:
        inbox = self._inbox
        inbox.read(0)
        unknown = {"status": states.PENDING, "result": None}
        return [self.meta_from_decoded(dict(inbox.records.get(task_id, unknown))) for task_id in task_ids]

    @contextmanager
    def watch(self, task_ids: Sequence[str]) -> Iterator[Watch]:
        inbox = self._inbox
        watch = _Watch(self, inbox)
        inbox.watches.add(watch)
        try:
            yield watch
        finally:
            inbox.watches.discard(watch)

    def ensure_chords_allowed(self) -> NoReturn:
        self._refuse()

    def close(self) -> None:
        self._inbox.close()

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: str | None = None, request: Any = None
    ) -> None:
        request = request or current.request()
        if not getattr(request, "reply_to", None):
            return
        record = results.new_record(task_id, state, result, traceback, request)
        if self.app.conf.result_extended:
            record |= results.extended_fields(request)
        try:
            self._send(record, request.reply_to)
        except PublishError as error:  # such as one above the size limit: the caller should not wait for it
            failure = self.prepare_exception(BackendError(f"The result cannot be sent. {error}"))
            with suppress(PublishError):
                self._send(
                    results.new_record(task_id, states.FAILURE, failure, None, request), request.reply_to
                )

    def _send(self, record: Record, reply_to: str) -> None:
        body, content_type, encoding, _ = self.codec.dumps(record, self.serializer)
        properties = {"correlation_id": record["task_id"], "delivery_mode": self._delivery_mode}
        # Not mandatory: the caller may be gone, or may never have asked.
        packet = wire.packet(Message(body, content_type, encoding, {}, properties), "", reply_to, False)
        try:
            self.broker.publisher.send(Shipment([packet]), outlasts_alarms=True)
        except BrokerUnavailable as error:
            raise BackendError(str(error)) from error

    def _get_task_meta_for(self, task_id: str) -> Record:
        return self.read_records([task_id])[0]

    def _forget(self, task_id: str) -> None:
        self._inbox.records.pop(task_id, None)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(
            "rpc:// stores nothing, so it cannot run a chord or save a group. "
            "Set result_backend to a Redis or SQL URL."
        )

    _save_group = _restore_group = _delete_group = _refuse


class _Inbox:
    """The latest record of each task, read by whichever thread is waiting."""

    def __init__(self, backend: RPCBackend) -> None:
        self._backend, self.pid = backend, os.getpid()
        seconds = backend.expires or 86400
        self.queue = Queue(
            backend.app.oid, queue_arguments=topology.CLASSIC, expires=seconds, message_ttl=seconds
        )
        self.records: dict[str, Record] = {}
        self.watches: set[_Watch] = set()
        self._lock = threading.Lock()
        self._link: Link | None = None

    def read(self, seconds: float) -> None:
        """Take in what has come, and wait this long if nothing has."""
        if not self._lock.acquire(timeout=seconds):
            return  # another thread is at it
        try:
            link = self._link or self._connect()
            link.deadline = monotonic() + seconds + PATIENCE
            self._take(link, seconds)
            while self._take(link, 0):
                pass
            link.flush()
        except BrokerUnavailable as error:
            self._disconnect()
            raise BackendError(str(error)) from error
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _connect(self) -> Link:
        self._link = link = self._backend.broker.server.connect(monotonic() + PATIENCE)
        topology.declare(link, self.queue)
        waiting = topology.ready_in(link, self.queue.name)
        link.consume(self.queue.name, _PREFETCH)
        while waiting and self._take(link, 1):
            waiting -= 1
        return link

    def _disconnect(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def _take(self, link: Link, seconds: float) -> bool:
        if not (frame := link.next_message(seconds)):
            return False
        tag, _, origin = frame.delivery()
        link.ack(MAIN, tag)
        with suppress(UnreadableMessage):
            self._note(wire.read_message(origin, frame.properties, frame.body))
        return True

    def _note(self, message: Message) -> None:
        task_id, backend = message.task_id, self._backend
        try:
            record = backend.codec.loads(message.body, message.content_type, message.content_encoding)
        except (ContentDisallowed, DecodeError) as error:
            record = results.new_record(task_id, states.FAILURE, backend.prepare_exception(error), None, None)
        if not (isinstance(record, dict) and "status" in record):
            return
        if self.records.get(task_id, {}).get("status") != states.SUCCESS:
            self.records[task_id] = record
            for watch in list(self.watches):
                watch.heard.append((task_id, record))
        if len(self.records) > MAX_RECORDS:
            del self.records[next(iter(self.records))]


class _Watch:
    def __init__(self, backend: RPCBackend, inbox: _Inbox) -> None:
        self._backend, self._inbox = backend, inbox
        self.heard: deque[tuple[str, Record]] = deque()

    def changes(self, pending: dict[str, Record | None], timeout: float) -> Updates:
        end = monotonic() + timeout
        while not self.heard and (left := end - monotonic()) > 0:
            self._inbox.read(min(left, _SHARE_SECONDS))
        heard = [self.heard.popleft() for _ in range(len(self.heard))]
        return [
            (key, self._backend.meta_from_decoded(dict(record))) for key, record in heard if key in pending
        ]
