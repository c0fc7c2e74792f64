"""One periodic task: what to send, and when."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache, partial, wraps
from typing import Any, Self

from potatoq import current
from potatoq.beat import logger
from potatoq.schedules import maybe_schedule

EDITABLE = ("task", "schedule", "args", "kwargs", "options")
_OTHER_KEYS = ("relative", "name", "last_run_at", "total_run_count", "app")


class BeatLazyFunc:
    """An argument that is worked out anew for each run."""

    def __init__(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.delay = partial(func, *args, **kwargs)

    def __call__(self) -> Any:
        return self.delay()


def evaluate_args(args: Iterable[Any] | None) -> list[Any]:
    return [value() if isinstance(value, BeatLazyFunc) else value for value in args or ()]


def evaluate_kwargs(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    return dict(zip(kwargs, evaluate_args(kwargs.values()), strict=True)) if kwargs else {}


def check_keys(definition: Mapping[str, Any]) -> None:
    if unknown := next((key for key in definition if key not in EDITABLE + _OTHER_KEYS), None):
        raise ValueError(
            f"{unknown!r} is not one of an entry's keys: {', '.join(EDITABLE)} and relative. "
            "An option such as queue or missed goes inside options."
        )


class ScheduleEntry:
    # For subclasses that do not call `__init__`.
    name: Any = None
    task: Any = None
    schedule: Any = None
    args: Any = None
    kwargs: Any = None
    options: Any = None
    last_run_at: Any = None
    total_run_count = 0

    def __init__(
        self,
        name: str | None = None,
        task: str | None = None,
        last_run_at: datetime | None = None,
        total_run_count: int | None = None,
        schedule: Any = None,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
        options: dict[str, Any] | None = None,
        relative: bool = False,
        app: Any = None,
    ) -> None:
        self.app, self.name, self.task = app, name, task
        self.args, self.kwargs, self.options = args, kwargs or {}, options or {}
        self.schedule = maybe_schedule(schedule, relative, app)
        self.last_run_at = last_run_at or self.default_now()
        self.total_run_count = total_run_count or 0

    def __init_subclass__(cls) -> None:
        """Name an entry that cannot be built, since django-celery-beat drops it without a word."""
        if not (build := vars(cls).get("__init__")):
            return

        @wraps(build)
        def build_or_report(self: ScheduleEntry, *args: Any, **kwargs: Any) -> None:
            try:
                build(self, *args, **kwargs)
            except ValueError as error:
                report_broken(self.name, str(error))
                raise

        cls.__init__ = build_or_report  # type: ignore[method-assign]

    def default_now(self) -> datetime:
        now: datetime = (self.schedule or self.app or current.app()).now()
        return now

    _default_now = default_now

    def is_due(self) -> tuple[bool, float]:
        state: tuple[bool, float] = self.schedule.is_due(self.last_run_at)
        return state

    def _next_instance(self, last_run_at: datetime | None = None) -> Self:
        """Return this entry as it is after a run."""
        fields: dict[str, Any] = dict(self, last_run_at=last_run_at or self.default_now())
        fields["total_run_count"] = self.total_run_count + 1
        return type(self)(**fields)

    __next__ = next = _next_instance

    def update(self, other: ScheduleEntry) -> None:
        """Take another entry's definition, and keep this one's history."""
        for field in EDITABLE:
            setattr(self, field, getattr(other, field))

    def editable_fields_equal(self, other: ScheduleEntry) -> bool:
        return all(getattr(self, field) == getattr(other, field) for field in EDITABLE)

    def __eq__(self, other: object) -> bool:
        return self.editable_fields_equal(other) if isinstance(other, ScheduleEntry) else NotImplemented

    def __lt__(self, other: ScheduleEntry) -> bool:
        return str(self.name) < str(other.name)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(vars(self).items())

    def __reduce__(self) -> tuple[Any, ...]:
        history = (self.last_run_at, self.total_run_count)
        definition = (self.schedule, self.args, self.kwargs, self.options)
        return type(self), (self.name, self.task, *history, *definition)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {self.task} {self.schedule}>"


@cache  # schedules are reloaded often, and once is enough
def report_broken(name: str, problem: str) -> None:
    logger.error("The schedule entry %r will not run: %s", name, problem)
