"""The `countdown`, `eta` and `expires` options, as headers and as moments."""

from __future__ import annotations

import time
from datetime import UTC, datetime, timedelta
from numbers import Number
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq


def after(app: Potatoq, option: str, delay: Any) -> tuple[str, float]:
    """Return the header and the timestamp of the moment that lies `delay` ahead."""
    if not isinstance(delay, Number | timedelta):
        raise TypeError(f"{option} must be a number of seconds, such as 60, not {delay!r}.")
    seconds: Any = delay.total_seconds() if isinstance(delay, timedelta) else delay
    try:
        moment = datetime.fromtimestamp(time.time() + float(seconds), app.timezone)
    except (OverflowError, OSError, ValueError):
        raise ValueError(f"{option} is out of range: {delay!r}") from None
    return moment.isoformat(), moment.timestamp()


def at(app: Potatoq, option: str, given: Any) -> tuple[str, float]:
    """Return the header and the timestamp of a datetime, or of its ISO 8601 text."""
    try:
        moment = given if isinstance(given, datetime) else datetime.fromisoformat(given)
    except (TypeError, ValueError):
        example = "datetime.now(UTC) + timedelta(hours=1)"
        raise ValueError(f"{option} must be a datetime, such as {example}, not {given!r}.") from None
    if moment.utcoffset() is not None:
        return moment.isoformat(), moment.timestamp()
    # Text is let through: it is what a retry copies from a message that Celery wrote.
    if app.defaults.refuses_naive_times and moment is given:
        raise ValueError(f"{option}={moment} has no time zone. Give it one, as datetime.now(UTC) does.")
    return moment.isoformat(), moment.replace(tzinfo=UTC).timestamp()


def expiry(app: Potatoq, expires: Any) -> tuple[str, float]:
    return (after if isinstance(expires, Number | timedelta) else at)(app, "expires", expires)
