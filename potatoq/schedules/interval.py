"""Schedules that repeat after a length of time."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, time, timedelta
from typing import Any

from potatoq.schedules.base import BaseSchedule
from potatoq.schedules.wall_clock import DAY, HOUR, MINUTE, instants_or_jump, reading

SECOND = timedelta(seconds=1)
LONGEST = timedelta(days=365_000)


class schedule(BaseSchedule):
    """Every `run_every` of elapsed time. With `relative`, rounded down to its largest unit on the clock."""

    relative = False
    run_every = timedelta(0)

    def __init__(
        self,
        run_every: float | timedelta | None = None,
        relative: bool = False,
        nowfun: Callable[[], datetime] | None = None,
        app: Any = None,
    ) -> None:
        if run_every is not None:  # subclasses that define `is_due` leave it out
            self.run_every = _length(run_every)
        self.relative = relative
        super().__init__(nowfun=nowfun, app=app)

    def next_after(self, moment: datetime) -> datetime:
        if not self.relative or self.run_every < SECOND:
            return moment + self.run_every
        if self.run_every < MINUTE:
            return (moment + self.run_every).replace(microsecond=0)
        return self._next_midnight(moment) if self.run_every >= DAY else self._next_round_time(moment)

    def _next_midnight(self, moment: datetime) -> datetime:
        midnight = datetime.combine(reading(moment, self.tz) + self.run_every, time())
        return next(due for due in instants_or_jump(midnight, self.tz) if due > moment)

    def _next_round_time(self, moment: datetime) -> datetime:
        end = moment + self.run_every
        unit = HOUR if self.run_every >= HOUR else MINUTE
        wall = reading(end, self.tz)
        rounded = wall - (wall - datetime.min) % unit
        # The neighbours matter where the clock moves by a part of the unit.
        nearby = (due for step in (-1, 0, 1) for due in instants_or_jump(rounded + step * unit, self.tz))
        ahead = sorted(due for due in nearby if due > moment)
        return max((due for due in ahead if due <= end), default=ahead[0])

    def _seconds_to_next(self) -> float:
        return super()._seconds_to_next() if self.relative else self.seconds

    @property
    def seconds(self) -> float:
        return self.run_every.total_seconds()

    @property
    def human_seconds(self) -> str:
        units = (("day", DAY), ("hour", HOUR), ("minute", MINUTE))
        name, unit = next((pair for pair in units if self.run_every >= pair[1]), ("second", SECOND))
        return f"{self.run_every / unit:.2f} {name}{'' if self.run_every == unit else 's'}"

    def __repr__(self) -> str:
        return f"<freq: {self.human_seconds}>" if self.run_every else object.__repr__(self)

    def __eq__(self, other: object) -> bool:
        return self.run_every == (other.run_every if isinstance(other, schedule) else other)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.run_every, self.relative, self.nowfun)


def _length(value: object) -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, int | float) and 1e-6 <= seconds <= LONGEST.total_seconds():
        return value if isinstance(value, timedelta) else timedelta(seconds=seconds)
    raise ValueError(
        f"{value!r} is not a schedule. Use a positive number of seconds such as 30, "
        "a timedelta of under 1000 years, or a crontab such as crontab.from_string('30 7 * * mon')."
    )


def maybe_schedule(s: Any, relative: bool = False, app: Any = None) -> Any:
    """Turn seconds or a timedelta into a schedule, and tie a schedule to `app`."""
    if s is None:
        return None
    if not hasattr(s, "is_due"):
        return schedule(s, relative, app=app)
    if app is not None:
        s.app = app
    return s
