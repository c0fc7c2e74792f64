"""Waiting for, and asking about, the workers of an integration test."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TextIO

from kombu.utils.functional import retry_over_time

from potatoq import states
from potatoq.exceptions import TimeoutError
from potatoq.result import ResultSet

_IDLE_POLL_SECONDS = 0.1


class Sentinel(Exception):
    """What is being waited for is not so yet."""


class ManagerMixin:
    app: Any

    def _init_manager(
        self, no_join: bool = False, stdout: TextIO | None = None, stderr: TextIO | None = None
    ) -> None:
        self.no_join, self.stdout, self.stderr = no_join, stdout or sys.stdout, stderr or sys.stderr

    def remark(self, s: str, sep: str = "-") -> None:
        print(sep + s, file=self.stdout)

    def warn(self, s: str) -> None:
        print(s, file=self.stderr)

    def wait_for(
        self,
        fun: Callable[..., Any],
        catch: Any,
        desc: str = "thing",
        errback: Callable[[Exception, float, int], object] | None = None,
        emit_warning: bool = False,
        **policy: Any,
    ) -> Any:
        """Call `fun` until it stops raising `catch`. `policy` is that of Kombu's `retry_over_time`."""

        def pause(error: Exception, intervals: Iterator[float], retries: int) -> float:
            seconds = next(intervals)
            if emit_warning:
                self.warn(f"No {desc} yet ({error!r}). The next try is in {seconds:g} s.")
            if errback:
                errback(error, seconds, retries)
            return seconds

        patience = {"max_retries": 10, "interval_start": 0.1, "interval_step": 0.5, "interval_max": 5.0}
        return retry_over_time(fun, catch, errback=pause, **patience | policy)

    def ensure_not_for_a_while(
        self, fun: Callable[..., Any], catch: Any, desc: str = "thing", **policy: Any
    ) -> None:
        policy = {"max_retries": 20, "interval_step": 0.02, **policy}
        try:
            self.wait_for(fun, catch, desc, **policy)
        except catch:
            return
        raise AssertionError(f"This happened, and must not: {desc}")

    def true_or_raise(self, fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if answer := fun(*args, **kwargs):
            return answer
        raise Sentinel

    def missing_results(self, r: Any) -> list[str]:
        return [result.id for result in r if not result.ready()]

    def join(self, r: Any, propagate: bool = False, max_retries: int | None = 10, **options: Any) -> Any:
        """Return the values of a result or a set of them, waiting up to `max_retries` timeouts."""
        if self.no_join:
            return None
        results = r if isinstance(r, ResultSet) else self.app.ResultSet([r])
        for _ in range(max_retries) if max_retries else count():
            with suppress(TimeoutError):
                return results.get(propagate=propagate, **options)
            self.remark(f"No result yet from {self.missing_results(results)}", "!")
        raise AssertionError(f"These tasks gave no result: {self.missing_results(results)}")

    def inspect(self, timeout: float = 3.0) -> Any:
        return self.app.control.inspect(timeout=timeout)

    def query_tasks(self, ids: Collection[str], timeout: float = 0.5) -> Iterator[tuple[str, Any]]:
        return iter((self.inspect(timeout).query_task(*ids) or {}).items())

    def query_task_states(self, ids: Collection[str], timeout: float = 0.5) -> dict[str, set[str]]:
        by_state = defaultdict(set)
        for _, tasks in self.query_tasks(ids, timeout):
            for task_id in tasks:
                by_state[tasks[task_id][0]].add(task_id)
        return by_state

    def _are_all(self, wanted: Collection[str], ids: Collection[str], timeout: float) -> bool:
        by_state = self.query_task_states(ids, timeout)
        return set(ids) <= {task_id for state in wanted for task_id in by_state[state]}

    def is_received(self, ids: Collection[str], timeout: float = 0.5) -> bool:
        return self._are_all(("reserved", "active", "ready"), ids, timeout)

    def is_accepted(self, ids: Collection[str], timeout: float = 0.5) -> bool:
        return self._are_all(("active", "ready"), ids, timeout)

    @staticmethod
    def is_result_task_in_progress(results: Any, **_: Any) -> bool:
        return {result.state for result in results} <= {states.STARTED, states.SUCCESS}

    def assert_task_worker_state(
        self, fun: Callable[..., bool], ids: Any, interval: float = 0.5, **policy: Any
    ) -> Any:
        return self.wait_for(partial(self.true_or_raise, fun, ids, timeout=interval), (Sentinel,), **policy)

    assert_task_state_from_result = assert_task_worker_state

    def assert_received(self, ids: Collection[str], **policy: Any) -> Any:
        return self.assert_task_worker_state(self.is_received, ids, **policy)

    def assert_accepted(self, ids: Collection[str], **policy: Any) -> Any:
        return self.assert_task_worker_state(self.is_accepted, ids, **policy)

    def assert_result_tasks_in_progress_or_completed(self, async_results: Any, **policy: Any) -> Any:
        return self.assert_task_worker_state(self.is_result_task_in_progress, async_results, **policy)

    def wait_until_idle(self) -> None:
        """Discard the tasks that wait, and wait for those that run."""
        control = self.app.control
        while control.purge() or any((control.inspect().active() or {}).values()):
            time.sleep(_IDLE_POLL_SECONDS)


class Manager(ManagerMixin):
    def __init__(self, app: Any, **options: Any) -> None:
        self.app = app
        self._init_manager(**options)
