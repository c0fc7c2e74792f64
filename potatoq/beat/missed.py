"""Which of an entry's due times are still sent when beat comes to it late."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from potatoq.schedules import BaseSchedule, schedule

# They sit among an entry's options, where Celery's beat lets them pass, so that a rollback needs no edit.
OPTIONS = frozenset({"missed", "max_missed", "missed_grace"})
MOST_MISSED = 10_000  # they are sent in one step


@dataclass(frozen=True, slots=True)
class MissedRuns:
    missed: str = "once"
    max_missed: int = 100
    missed_grace: float = 60.0  # longer than a takeover, so that a failover skips nothing

    def __post_init__(self) -> None:
        if self.missed not in ("once", "skip", "all"):
            raise ValueError(f"missed={self.missed!r} is not a policy. Use 'once', 'skip' or 'all'.")
        if not isinstance(self.max_missed, int) or not 1 <= self.max_missed <= MOST_MISSED:
            raise ValueError(f"max_missed={self.max_missed!r} must be from 1 to {MOST_MISSED}, such as 100.")
        if not isinstance(self.missed_grace, int | float) or not self.missed_grace > 0:
            raise ValueError(f"missed_grace={self.missed_grace!r} must be seconds above 0, such as 60.")

    @staticmethod
    def of(options: Mapping[str, Any]) -> MissedRuns:
        given = OPTIONS.intersection(options)
        if not given:
            return DEFAULT
        for option, policy in (("max_missed", "all"), ("missed_grace", "skip")):
            if option in given and options.get("missed") != policy:
                raise ValueError(f"{option} has no effect without missed={policy!r}. Add that, or remove it.")
        return MissedRuns(**{name: options[name] for name in given})

    def choose(self, when: BaseSchedule, last: datetime, now: datetime) -> tuple[list[datetime], datetime]:
        """Return the due times to send, and the latest one that has passed, sent or not."""
        passed = latest_due_times(when, last, now, self.max_missed if self.missed == "all" else 1)
        if not passed:
            return [], last
        too_late = self.missed == "skip" and (now - passed[-1]).total_seconds() > self.missed_grace
        return [] if too_late else passed, passed[-1]


DEFAULT = MissedRuns()


def latest_due_times(when: BaseSchedule, last: datetime, now: datetime, limit: int) -> list[datetime]:
    """Return at most `limit` due times after `last` and up to `now`, without walking a long downtime."""
    first = when.next_after(last)
    if first > now:
        return []
    second = when.next_after(first)
    if second > now:
        return [first]
    span = (second - first).total_seconds() * limit
    while True:
        start = _skip_ahead(when, last, (now - last).total_seconds() - span)
        found: deque[datetime] = deque(maxlen=limit)
        due = start
        while (due := when.next_after(due)) <= now:
            found.append(due)
        if len(found) == limit or start == last:
            return list(found)
        span *= 2


def _skip_ahead(when: BaseSchedule, last: datetime, seconds: float) -> datetime:
    """Move on by up to `seconds`. An interval moves by whole periods, to keep its rhythm."""
    step = when.run_every if isinstance(when, schedule) else datetime.resolution
    return last + step * int(max(seconds, 0) / step.total_seconds())
