"""Which time limits a run has: those of its message, its task, the settings, or the defaults."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from potatoq.app.settings.conf import UNSET

if TYPE_CHECKING:
    from potatoq.app.running.context import Context
    from potatoq.app.task import Task

GRACE_SECONDS = 30  # between a soft limit and a hard one, when only one of them is given

Limits = tuple[float | None, float | None]


class TimeLimits:
    """Remembers its last answer, since nearly every run of a task has the same."""

    def __init__(self, task: Task[..., Any]) -> None:
        self._task, self._conf = task, task.app.conf
        self._last: tuple[object, Limits] = (None, (None, None))

    def of(self, request: Context) -> Limits:
        task = self._task
        inputs = (request.timelimit, task.time_limit, task.soft_time_limit, self._conf.revision)
        known, limits = self._last
        if inputs != known:
            limits = self._work_out(*(request.timelimit or (None, None)))
            self._last = inputs, limits
        return limits

    def _work_out(self, sent_hard: float | None, sent_soft: float | None) -> Limits:
        hard, soft = sent_hard or self._chosen("time_limit"), sent_soft or self._chosen("soft_time_limit")
        if hard is UNSET:
            needed = soft + GRACE_SECONDS if soft and soft is not UNSET else 0
            hard = max(self._conf.task_time_limit, needed)
        if soft is UNSET:
            derived = hard and self._task.app.defaults.derives_soft_limit
            soft = max(hard - GRACE_SECONDS, hard * 0.9) if derived else None
        return hard or None, soft or None

    def _chosen(self, name: str) -> Any:
        value = self._task.declared(name)
        if value is UNSET and self._conf.is_explicit(f"task_{name}"):
            return self._conf[f"task_{name}"]
        return value
