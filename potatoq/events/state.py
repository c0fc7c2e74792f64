"""A picture of the cluster, built from its events."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from kombu.utils.functional import LRUCache

from potatoq import states
from potatoq.protocol.events import EventFields

T = TypeVar("T")

_HEARTBEATS_KEPT = 4
_STATE_AFTER = {
    "sent": states.PENDING,
    "received": states.RECEIVED,
    "started": states.STARTED,
    "succeeded": states.SUCCESS,
    "failed": states.FAILURE,
    "retried": states.RETRY,
    "revoked": states.REVOKED,
    "rejected": states.REJECTED,
}


class _FromEvents:
    """Takes each field of an event as an attribute. A standard field that none has given is None."""

    _fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name in self._fields:
            return None
        raise AttributeError(name)

    def update(self, fields: EventFields) -> None:
        vars(self).update(fields)


class Worker(_FromEvents):
    _fields = (
        *("hostname", "pid", "freq", "heartbeats", "clock", "active", "processed", "loadavg"),
        *("sw_ident", "sw_ver", "sw_sys"),
    )

    def __init__(self, hostname: str | None = None, **fields: Any) -> None:
        self.hostname, self.freq, self.clock = hostname, 60.0, 0
        self.heartbeats: list[float] = []  # by the monitor's clock
        self.update(fields)

    def heard_at(self, moment: float) -> None:
        self.heartbeats = sorted([*self.heartbeats, moment])[-_HEARTBEATS_KEPT:]

    @property
    def id(self) -> str:
        return f"{self.hostname}.{self.pid}"

    @property
    def heartbeat_expires(self) -> float:
        return self.heartbeats[-1] + 2 * float(self.freq)

    @property
    def alive(self) -> bool:
        return bool(self.heartbeats) and time.time() < self.heartbeat_expires

    @property
    def status_string(self) -> str:
        return "ONLINE" if self.alive else "OFFLINE"

    def __repr__(self) -> str:
        return f"<Worker: {self.hostname} ({self.status_string})>"


class Task(_FromEvents):
    _info_fields = (
        *("args", "kwargs", "retries", "result", "eta", "runtime", "expires", "exception"),
        *("exchange", "routing_key", "root_id", "parent_id"),
    )
    _fields = (
        *("uuid", "name", "state", "worker", "client", "timestamp", "clock", "traceback"),
        *("root", "parent", "children", *_STATE_AFTER, *_info_fields),
    )

    def __init__(self, uuid: str, cluster_state: State | None = None, **fields: Any) -> None:
        self.uuid, self.cluster_state = uuid, cluster_state
        self.state, self.clock = states.PENDING, 0
        self.update(fields)

    def apply(self, subject: str, event: EventFields) -> None:
        state = _STATE_AFTER.get(subject, subject.upper())
        if subject in _STATE_AFTER:
            setattr(self, subject, event.get("timestamp"))
        if self._supersedes(state, event):
            self.update({name: value for name, value in event.items() if getattr(self, name, None) is None})
            if (event.get("retries") or 0) > (self.retries or 0):  # a retry can overtake the end of its run
                self.update({"retries": event["retries"], "eta": event.get("eta")})
        else:
            self.update({**event, "state": state})

    def _supersedes(self, state: str, event: EventFields) -> bool:
        """Tell whether an event is older news than what is known, as happens between senders."""
        if states.RETRY in (state, self.state) or states.precedence(state) <= states.precedence(self.state):
            return False
        replayed = self.state == states.FAILURE and state == states.RECEIVED
        return not (replayed and event.get("timestamp", 0) > (self.failed or 0))

    @property
    def id(self) -> str:
        return self.uuid

    @property
    def origin(self) -> Any:
        return self.worker.id if self.worker else self.client

    @property
    def ready(self) -> bool:
        return self.state in states.READY_STATES

    @property
    def parent(self) -> Task | None:
        return self._relative(self.parent_id)

    @property
    def root(self) -> Task | None:
        return self._relative(self.root_id)

    @property
    def children(self) -> list[Task]:
        child_ids = self.cluster_state.child_ids.data.get(self.uuid, ()) if self.cluster_state else ()
        return list(filter(None, map(self._relative, child_ids)))

    def _relative(self, task_id: str | None) -> Task | None:
        return self.cluster_state.tasks.data.get(task_id) if self.cluster_state else None

    def info(self, fields: Iterable[str] | None = None, extra: Iterable[str] | None = None) -> EventFields:
        names = [*(self._info_fields if fields is None else fields), *(extra or ())]
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}

    def as_dict(self) -> EventFields:
        by_id = {"root": self.root_id, "parent": self.parent_id, "children": [c.id for c in self.children]}
        return {name: getattr(self, name) for name in self._fields} | by_id

    def __repr__(self) -> str:
        return f"<Task: {self.name}({self.uuid}) {self.state}>"


class _Index:
    """Gives a key's tasks when subscripted, and (id, task) pairs, newest first, when called."""

    def __init__(self, state: State, key_of: Callable[[Task], Any]) -> None:
        self._state, self._key_of = state, key_of

    def __call__(
        self, key: str, limit: int | None = None, reverse: bool = True
    ) -> Iterator[tuple[str, Task]]:
        pairs = self._state.tasks_by_time(reverse=reverse)
        return islice((pair for pair in pairs if self._key_of(pair[1]) == key), limit)

    def __getitem__(self, key: str) -> set[Task]:
        return {task for _, task in self(key)}


class State:
    """Feed it with `event`. It keeps the workers and tasks that were last heard of, up to its limits."""

    Worker, Task = Worker, Task

    def __init__(
        self,
        callback: Callable[[State, EventFields], object] | None = None,
        *,
        max_workers_in_memory: int = 5000,
        max_tasks_in_memory: int = 10_000,
        on_node_join: Callable[[Any], object] | None = None,
        on_node_leave: Callable[[Any], object] | None = None,
    ) -> None:
        self.event_callback, self.on_node_join, self.on_node_leave = callback, on_node_join, on_node_leave
        self.max_workers_in_memory, self.max_tasks_in_memory = max_workers_in_memory, max_tasks_in_memory
        self.workers, self.tasks = LRUCache(max_workers_in_memory), LRUCache(max_tasks_in_memory)
        self.child_ids = LRUCache(max_tasks_in_memory)  # by the parent's id, which may be heard of later
        self.event_count = self.task_count = 0
        self._names: set[str] = set()
        self._mutex = threading.RLock()

    def event(self, event: EventFields) -> tuple[tuple[Any, bool], str] | None:
        """Return ((the worker or task, whether it is new), the event's subject), if it is about one."""
        with self._mutex:
            self.event_count += 1
            if self.event_callback:
                self.event_callback(self, event)
            group, _, subject = event["type"].partition("-")
            if group == "worker" and "hostname" in event:
                return self._worker_event(subject, event), subject
            if group == "task" and "hostname" in event and "uuid" in event:
                return self._task_event(subject, event), subject
            return None

    def _worker_event(self, subject: str, event: EventFields) -> tuple[Any, bool]:
        worker, created = self.get_or_create_worker(event["hostname"])
        worker.update(event)
        if subject == "offline":
            worker.heartbeats = []
            if self.on_node_leave:
                self.on_node_leave(worker)
            if created or self.on_node_leave:
                del self.workers[worker.hostname]
            return worker, False
        worker.heard_at(event.get("local_received") or time.time())
        if self.on_node_join and (created or subject == "online"):
            self.on_node_join(worker)
        return worker, created

    def _task_event(self, subject: str, event: EventFields) -> tuple[Any, bool]:
        task, created = self.get_or_create_task(event["uuid"])
        if subject == "sent":
            task.client = event["hostname"]
        else:
            task.worker, _ = self.get_or_create_worker(event["hostname"])
            task.worker.heard_at(event.get("local_received") or time.time())
        self.task_count += subject == "received"
        task.apply(subject, event)
        if task.name:
            self._names.add(task.name)
        if task.parent_id:
            self._note_child(task)
        return task, created

    def _note_child(self, task: Any) -> None:
        siblings = self.child_ids.setdefault(task.parent_id, {})
        siblings[task.uuid] = None
        if len(siblings) > self.max_tasks_in_memory > 0:
            del siblings[next(iter(siblings))]

    def get_or_create_worker(self, hostname: str, **fields: Any) -> tuple[Any, bool]:
        if created := hostname not in self.workers:
            self.workers[hostname] = self.Worker(hostname)
        self.workers[hostname].update(fields)
        return self.workers[hostname], created

    def get_or_create_task(self, uuid: str) -> tuple[Any, bool]:
        if created := uuid not in self.tasks:
            self.tasks[uuid] = self.Task(uuid, cluster_state=self)
        return self.tasks[uuid], created

    def itertasks(self, limit: int | None = None) -> Iterator[tuple[str, Any]]:
        with self._mutex:
            return iter(list(islice(self.tasks.data.items(), limit or None)))

    def tasks_by_time(self, limit: int | None = None, reverse: bool = True) -> Iterator[tuple[str, Any]]:
        ordered = sorted(self.itertasks(), key=lambda pair: pair[1].timestamp or 0, reverse=reverse)
        return islice(ordered, limit)

    tasks_by_timestamp = tasks_by_time

    @property
    def tasks_by_type(self) -> _Index:
        return _Index(self, lambda task: task.name)

    @property
    def tasks_by_worker(self) -> _Index:
        return _Index(self, lambda task: task.worker and task.worker.hostname)

    def task_types(self) -> list[str]:
        return sorted(self._names)

    def alive_workers(self) -> Iterator[Any]:
        return (worker for worker in list(self.workers.data.values()) if worker.alive)

    def freeze_while(self, fun: Callable[..., T], *args: Any, clear_after: bool = False, **kwargs: Any) -> T:
        """Call a function while no event can change the state."""
        with self._mutex:
            try:
                return fun(*args, **kwargs)
            finally:
                if clear_after:
                    self.clear()

    def clear(self, ready: bool = True) -> None:
        with self._mutex:
            self.workers.clear()
            self.clear_tasks(ready)
            self.event_count = self.task_count = 0

    def clear_tasks(self, ready: bool = True) -> None:
        """Forget the tasks that have ended, or with `ready=False` all of them."""
        with self._mutex:
            for uuid, task in self.itertasks():
                if task.ready or not ready:
                    del self.tasks[uuid]

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, since a subclass's own attributes may not survive pickling.
        kept = ("workers", "tasks", "child_ids", "_names", "max_workers_in_memory", "max_tasks_in_memory")
        return type(self), (), {name: getattr(self, name) for name in kept}

    def __repr__(self) -> str:
        return f"<State: events={self.event_count} tasks={self.task_count}>"
