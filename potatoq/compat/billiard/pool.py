"""billiard's pools, and the method that Sentry wraps to flush its events before a slot exits."""

from collections.abc import Callable
from multiprocessing.pool import ApplyResult, Pool, ThreadPool

from potatoq.worker import hooks

__all__ = ["ApplyResult", "Pool", "ThreadPool", "Worker"]


class Worker:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work

    def workloop(self) -> None:
        self._work()


hooks.around_slot = lambda work: Worker(work).workloop()
