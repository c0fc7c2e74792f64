"""What a rule is. Its function's name is its id, and its docstring is the consequence."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple, TypeVar

from potatoq.doctor.facts import BrokerKind, System, Task
from potatoq.doctor.values import NOWHERE, Entry, Place, Undecided
from potatoq.utils.printable import counted


class Severity(IntEnum):
    NOTE = 1
    WARNING = 2
    ERROR = 3

    def __str__(self) -> str:
        return self.name.lower()


NOTE, WARNING, ERROR = Severity


class Part(StrEnum):
    RISK = "risk"
    CHANGE = "change"
    BLOCKER = "blocker"


class Hit(NamedTuple):
    """One case of a rule."""

    place: Place
    detail: str  # a sentence that never quotes a setting's text, which could be a secret
    setting: str | None = None
    severity: Severity | None = None  # where this case is better or worse than the rule's usual one
    fix: str | None = None


@dataclass(frozen=True)
class Rule:
    id: str
    consequence: str
    check: Callable[..., Hit | None]
    severity: Severity
    fix: str
    potatoq: str = ""  # what Potatoq does. Without it, the risk is the same there
    part: Part = Part.RISK
    each: Callable[[System], Iterable[Any]] | None = None  # the subjects, if it is not the whole system
    brokers: Sequence[BrokerKind] = ()
    shown_by: str = ""  # the run in tests/doctor/proofs.py in which real Celery loses or repeats a task

    def hits(self, system: System) -> Iterator[Hit]:
        """Yield the cases that are certain. What stays undecided is noted in the system."""
        if not system.is_on_celery and (self.potatoq or self.part is Part.CHANGE):
            return
        try:
            if self.brokers and system.broker not in self.brokers:
                return
            subjects = [(subject,) for subject in self.each(system)] if self.each else [()]
        except Undecided as undecided:
            system.note(undecided)
            return
        for subject in subjects:
            try:
                yield from filter(None, [self.check(system, *subject)])
            except Undecided as undecided:
                system.note(undecided)


RULES: dict[str, Rule] = {}
Check = TypeVar("Check", bound=Callable[..., Hit | None])


def rule(severity: Severity, **fields: Any) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        name = check.__name__.replace("_", "-")
        RULES[name] = Rule(name, " ".join((inspect.getdoc(check) or "").split()), check, severity, **fields)
        return check

    return register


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
