"""Waiting for a condition, with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.02


def until(condition: Callable[[], T | None], timeout: float = 30, what: str = "") -> T:
    """Return the first truthy value of `condition()`, or raise TimeoutError."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what or _describe(condition)}")
        time.sleep(POLL_SECONDS)
    return value


def happens(condition: Callable[[], object], timeout: float) -> bool:
    """Like `until`, for a caller to whom "it never happened" is an answer and not an error."""
    try:
        return bool(until(condition, timeout))
    except TimeoutError:
        return False


def _describe(condition: Callable[[], object]) -> str:
    code = getattr(condition, "__code__", None)
    return f"the condition at {code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
