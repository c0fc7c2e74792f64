"""Celery's notation for rate limits."""

import math

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_SLOWEST = 1e-9  # once in 30 years. Far below it, the time between two runs overflows.


def per_second(rate: str | float | None) -> float:
    """Read "10/s", "100/m", "5/h" or a number per second. Zero means no limit."""
    if not rate:
        return 0.0
    count, _, unit = str(rate).partition("/")
    try:
        result = float(count) / _SECONDS[unit.strip() or "s"]
    except (KeyError, ValueError):
        result = math.nan
    if not (result == 0 or _SLOWEST <= result < math.inf):
        raise ValueError(f"{rate!r} is not a rate. Write a count per s, m or h, such as '100/m'.")
    return result
