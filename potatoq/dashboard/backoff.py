"""Slowing down whoever guesses passwords."""

import time
from collections.abc import Callable, Hashable

_FREE_TRIES = 5
_LONGEST_WAIT = 60.0  # short, since a stranger can run up the count of someone's name
_FORGOTTEN_AFTER = 3600.0
_MOST_KEYS = 10_000


class Backoff:
    """After a few failures under one key, each further one doubles the wait. The caller locks."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._failures: dict[Hashable, tuple[int, float]] = {}  # the count, and the time of the latest

    def wait(self, key: Hashable) -> float:
        count, latest = self._failures.get(key, (0, 0.0))
        if count < _FREE_TRIES:
            return 0.0
        pause = min(2.0 ** min(count - _FREE_TRIES + 1, 10), _LONGEST_WAIT)
        return max(latest + pause - self._clock(), 0.0)

    def fail(self, key: Hashable) -> None:
        now = self._clock()
        count, latest = self._failures.pop(key, (0, now))
        self._failures[key] = (count + 1 if now - latest < _FORGOTTEN_AFTER else 1, now)
        if len(self._failures) > _MOST_KEYS:
            del self._failures[next(iter(self._failures))]

    def forget(self, key: Hashable) -> None:
        self._failures.pop(key, None)
