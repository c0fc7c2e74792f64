"""Telling a task from another function or class, and collecting its options."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Any

from potatoq.doctor.facts import Task
from potatoq.doctor.reading.configuration import plain
from potatoq.doctor.reading.expressions import dotted
from potatoq.doctor.reading.files import module_name
from potatoq.doctor.reading.objects import App, Class, Function, Member, Symbol
from potatoq.doctor.reading.project import Project
from potatoq.doctor.reading.statements import Interpreter
from potatoq.doctor.values import Place, Table


class Tasks:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._found: dict[object, Task | None] = {}

    def of(self, value: Any) -> Task | None:
        """Return the task that a value stands for, the same one each time."""
        if not isinstance(value, Function | Class):
            return None
        key = value.node if isinstance(value, Function) else value
        if key not in self._found:
            self._found[key] = (
                self._decorated(value) if isinstance(value, Function) else self._subclass(value)
            )
        return self._found[key]

    def _decorated(self, function: Function) -> Task | None:
        reader = Interpreter(self._project, function.file, function.scopes)
        for decorator in function.node.decorator_list:
            if not dotted(decorator).endswith("task"):
                continue
            callee = reader.value(decorator.func if isinstance(decorator, ast.Call) else decorator)
            if not _makes_tasks(callee, dotted(decorator)):
                continue
            own = reader.keywords(decorator) if isinstance(decorator, ast.Call) else Table()
            app = callee.owner if isinstance(callee, Member) and isinstance(callee.owner, App) else None
            base = own.get("base") or self._default_base(app)
            inherited = self._project.flatten(self._project.by_name(base, function.file.parent))
            return self._task(function.node.name, reader.place(decorator), own, inherited)
        return None

    def _subclass(self, created: Class) -> Task | None:
        run = created.get("run")
        if isinstance(run, Function) and any(map(_is_task_class, self._project.lineage(created))):
            return self._task("run", created.place, Table(), self._project.flatten(created))
        return None

    def _default_base(self, app: App | None) -> Any:
        for one in [app] if app else self._project.apps.values():
            if base := one.attributes.get("Task") or one.attributes.get("task_cls"):
                return base
        return None

    def _task(self, function_name: str, place: Place, own: Table, inherited: Table) -> Task:
        given = own.get("name") or inherited.get("name")
        name = given if isinstance(given, str) else f"{module_name(place.file or Path())}.{function_name}"
        return Task(name, place, plain(self._project, own), plain(self._project, inherited))


def _makes_tasks(callee: Any, written: str) -> bool:
    if isinstance(callee, Member) and isinstance(callee.owner, App):
        return callee.name in ("task", "periodic_task")
    if isinstance(callee, Symbol):
        is_an_apps = callee.dotted.endswith(".task") and "celery" in callee.dotted.lower()
        return is_an_apps or callee.is_celerys("task", "shared_task") or written == "app.task"
    maker = getattr(getattr(callee, "owner", None), "reason", "")
    return "celery" in f"{written} {maker}".lower() and written.endswith(".task")


def _is_task_class(value: Any) -> bool:
    if isinstance(value, Member):
        return isinstance(value.owner, App) and value.name == "Task"
    return isinstance(value, Symbol) and value.is_celerys("Task", "DjangoTask")
