"""Which workers answer just now, and whether each is Celery's or Potatoq's."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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


def answering(app: Potatoq, timeout: float = 1.0) -> list[WorkerInfo]:
    """A worker that is shutting down, busy in a solo pool or without remote control may not answer."""
    inspect = app.control.inspect(timeout=timeout)
    with ThreadPoolExecutor() as threads:  # each question takes the whole timeout
        asked = [threads.submit(question) for question in (inspect.stats, inspect.active_queues)]
        stats, queues = (answer.result() or {} for answer in asked)
    return [_describe(name, stats[name], queues.get(name)) for name in sorted(stats)]


def _describe(name: str, stats: dict[str, Any], queues: Any) -> WorkerInfo:
    is_potatoq = str(stats.get("pool", {}).get("implementation")).startswith("potatoq")
    names = tuple(queue["name"] for queue in queues) if isinstance(queues, list) else ()
    return WorkerInfo(name, is_potatoq, names, stats)
