"""Celery's notation for rate limits."""

import math

_SECONDS = {"s": 1, "m": 60, "h": 3600}


def per_second(rate: str | float | None) -> float:
    """Read "10/s", "100/m", "5/h" or a number per second. Zero means no limit."""
    if not rate:
        return 0.0
    count, _, unit = str(rate).partition("/")
    try:
        result = float(count) / _SECONDS[unit.strip() or "s"]
    except (KeyError, ValueError):
        result = math.nan
    if not 0 <= result < math.inf:
        raise ValueError(f"{rate!r} is not a rate. Write a count per s, m or h, such as '100/m'.")
    return result
