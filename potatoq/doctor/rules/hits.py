"""Making a rule's case: where it points, and the words that several rules use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from potatoq.doctor.facts import Command, System, Task
from potatoq.doctor.rules.base import Hit
from potatoq.doctor.values import NOWHERE, Entry
from potatoq.utils.printable import counted


def at(entry: Entry, detail: str, setting: str | None = None, **more: Any) -> Hit:
    suffix = f" That is the default of ${entry.variable}." if entry.variable else ""
    return Hit(entry.place, detail + suffix, setting, **more)


def at_setting(system: System, name: str, detail: str, **more: Any) -> Hit:
    """Point at a setting, or at where it would go."""
    return at(system.entry(name) or Entry(None, system.home), detail, name, **more)


def at_option(system: System, task: Task, option: str, detail: str, **more: Any) -> Hit:
    """Point at a task's option, or at the setting that stands in for it."""
    if entry := system.declared(task, option):
        return at(entry, detail, option, **more)
    return at_setting(system, f"task_{option}", detail, **more)


def at_flag(system: System, worker: Command | None, name: str, detail: str, **more: Any) -> Hit:
    """Point at a worker's flag, or else at the setting that it stands for."""
    hit = at_setting(system, name, detail, **more)
    return hit._replace(place=worker.place) if worker and name.partition("_")[2] in worker.flags else hit


def at_rate_limit(system: System, task: Task, detail: str, **more: Any) -> Hit:
    is_own = system.declared(task, "rate_limit")
    return at_option(system, task, "rate_limit" if is_own else "default_rate_limit", detail, **more)


def naming(system: System, tasks: Sequence[Task]) -> str:
    """Say which tasks are meant, in few words."""
    if tasks[0].place == NOWHERE and not system.tasks:
        return "every task"
    if len(tasks) <= 2:
        return " and ".join(task.name for task in tasks)
    return (
        f"all {len(tasks)} tasks"
        if len(tasks) == len(system.tasks)
        else f"{len(tasks)} of {len(system.tasks)} tasks"
    )


def span(seconds: float) -> str:
    for size, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds % size == 0:
            return counted(int(seconds // size), unit)
    return f"{seconds:,.10g} s"
