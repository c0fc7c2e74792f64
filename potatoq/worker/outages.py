"""Riding out a broker or a backend that does not answer."""

import logging
import random

from potatoq.exceptions import BackendError, BrokerUnavailable, ImproperlyConfigured

logger = logging.getLogger("celery.worker.consumer")

Errors = tuple[type[Exception], ...]

UNREACHABLE: Errors = (BrokerUnavailable, BackendError)
# A refused password counts once a worker runs: an operator may be rotating it. A step that also
# serializes must use the former, since a serializer that is set up wrongly raises the same.
OUTAGES: Errors = (*UNREACHABLE, ImproperlyConfigured)


class Backoff:
    """The pauses between attempts at one thing. Each failure gets a log line."""

    def __init__(self, action: str, longest: float = 2.0, quiet: bool = False) -> None:
        """`quiet` is for those who would only repeat what the lease keeper reports."""
        self._action, self._longest = action, longest
        self._level = logging.DEBUG if quiet else logging.WARNING
        self.failures = 0

    def failed(self, error: BaseException) -> float:
        """Return how long to wait before the next attempt."""
        self.failures += 1
        pause = min(self._longest, 0.05 * 2.0 ** min(self.failures, 20)) * random.uniform(0.5, 1)
        logger.log(self._level, "Cannot %s, trying again in %.1f s: %s", self._action, pause, error)
        return pause

    def succeeded(self) -> None:
        if self.failures:
            logger.log(self._level, "Able to %s again.", self._action)
        self.failures = 0
