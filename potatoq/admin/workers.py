"""Which workers answer just now, what each is doing, and how each takes an order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from potatoq.app.control import flatten_reply
from potatoq.utils.printable import mask_passwords

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq


@dataclass(frozen=True)
class WorkerInfo:
    name: str
    is_potatoq: bool
    queues: tuple[str, ...]
    stats: dict[str, Any]

    @property
    def kind(self) -> str:
        return "Potatoq" if self.is_potatoq else "Celery"

    @property
    def processed(self) -> int:
        """Both kinds count a task as it starts."""
        return sum(self.stats.get("total", {}).values())


@dataclass(frozen=True)
class ActiveTask:
    id: str
    task: str
    started_at: float | None


@dataclass(frozen=True)
class WorkerCard:
    """None means that the worker did not say. Arguments are left out."""

    name: str
    kind: str
    pid: int | None
    uptime: float | None
    pool: str
    concurrency: int | None
    processed: int
    queues: tuple[str, ...]
    active: list[ActiveTask] | None
    reserved: int | None
    scheduled: int | None


@dataclass(frozen=True)
class Replies:
    """An order may have reached a silent worker all the same."""

    acknowledged: list[str]
    refused: dict[str, str]
    silent: list[str]


def ask_together(*questions: Callable[[], Any]) -> list[Any]:
    """Ask at the same time, since each question can take the whole timeout. No answer is {}."""
    with ThreadPoolExecutor(len(questions)) as threads:
        return [asked.result() or {} for asked in [threads.submit(question) for question in questions]]


def answering(app: Potatoq, timeout: float = 1.0) -> list[WorkerInfo]:
    """A worker that is shutting down, busy in a solo pool or without remote control may not answer."""

    def ask(command: str) -> list[tuple[str, Any]]:
        # Not by name: beside Celery's worker on one host, ours has the same name by default.
        replies = app.control.broadcast(command, reply=True, timeout=timeout)
        return sorted((answer for reply in replies for answer in reply.items()), key=lambda one: one[0])

    stats, queues = ask_together(partial(ask, "stats"), partial(ask, "active_queues"))
    return [_describe(name, answer, _consumed_by(name, queues)) for name, answer in stats]


def _consumed_by(name: str, answers: list[tuple[str, Any]]) -> list[Any]:
    """Namesakes cannot be told apart, so each is taken to consume the queues of all."""
    lists = (answer for who, answer in answers if who == name and isinstance(answer, list))
    return list({queue["name"]: queue for queues in lists for queue in queues}.values())


def is_potatoq(stats: dict[str, Any]) -> bool:
    return str(stats.get("pool", {}).get("implementation")).startswith("potatoq")


def _describe(name: str, stats: dict[str, Any], queues: Any) -> WorkerInfo:
    names = tuple(queue["name"] for queue in queues) if isinstance(queues, list) else ()
    return WorkerInfo(name, is_potatoq(stats), names, stats)


def cards(app: Potatoq, timeout: float = 1.0) -> list[WorkerCard]:
    if not (found := answering(app, timeout)):
        return []
    everyone = app.control.inspect([worker.name for worker in found], timeout)
    # A Potatoq worker holds no delayed task: it would answer with those that wait in the broker.
    holders = [worker.name for worker in found if not worker.is_potatoq]
    active, reserved, scheduled = ask_together(
        partial(everyone.active, safe=True),
        partial(everyone.reserved, safe=True),
        partial(app.control.inspect(holders, timeout).scheduled, safe=True) if holders else dict,
    )
    return [_card(each, *(said.get(each.name) for said in (active, reserved, scheduled))) for each in found]


def _card(worker: WorkerInfo, active: Any, reserved: Any, scheduled: Any) -> WorkerCard:
    pool = worker.stats.get("pool", {})
    return WorkerCard(
        name=worker.name,
        kind=worker.kind,
        pid=worker.stats.get("pid"),
        uptime=worker.stats.get("uptime"),
        pool=_pool_name(worker),
        concurrency=len(pool["processes"])
        if _pool_name(worker) == "prefork"
        else pool.get("max-concurrency"),
        processed=worker.processed,
        queues=worker.queues,
        active=list(map(_active_task, active)) if isinstance(active, list) else None,
        reserved=_length(reserved),
        scheduled=0 if worker.is_potatoq else _length(scheduled),
    )


def _pool_name(worker: WorkerInfo) -> str:
    """Shorten "celery.concurrency.prefork:TaskPool" to the name that --pool takes."""
    pool = worker.stats.get("pool", {})
    if worker.is_potatoq:
        return str(pool.get("kind", "unknown"))
    module = str(pool.get("implementation", "unknown")).partition(":")[0].rpartition(".")[2]
    return "threads" if module == "thread" else module


def _active_task(request: dict[str, Any]) -> ActiveTask:
    return ActiveTask(str(request.get("id")), str(request.get("name")), request.get("time_start"))


def _length(answer: Any) -> int | None:
    return len(answer) if isinstance(answer, list) else None


def order(app: Potatoq, names: Sequence[str], command: str, timeout: float, **arguments: Any) -> Replies:
    """Give a remote-control command to these workers."""
    return sort_replies(
        app.control.broadcast(command, arguments, list(names), reply=True, timeout=timeout), names
    )


def sort_replies(replies: list[dict[str, Any]], expected: Sequence[str]) -> Replies:
    answers = flatten_reply(replies)
    refused = {
        name: mask_passwords(str(answer["error"]))
        for name, answer in sorted(answers.items())
        if isinstance(answer, dict) and "error" in answer
    }
    return Replies(sorted(answers.keys() - refused), refused, sorted(set(expected) - answers.keys()))
