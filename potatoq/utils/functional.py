"""Helpers for values that come in more than one shape."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from types import CoroutineType
from typing import Any


def maybe_list(value: Any) -> Any:
    """Wrap a single value in a list. None stays None; a string or a signature is a single value."""
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return value if value is None or several else [value]


def in_seconds(period: Any) -> float:
    return period.total_seconds() if isinstance(period, timedelta) else float(period)


def awaited(value: Any) -> Any:
    """Return what the app's code has returned, or if that is a coroutine, run it for its value."""
    if type(value) is not CoroutineType:
        return value
    from potatoq.utils.coroutines import complete  # asyncio is slow to import

    return complete(value)
