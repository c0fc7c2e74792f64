"""One task's view of `current.frame`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from potatoq import current

if TYPE_CHECKING:
    from potatoq.app.context import Context


class RequestStack:
    __slots__ = ("_task",)

    def __init__(self, task: object) -> None:
        self._task = task

    @property
    def top(self) -> Context | None:
        frame = current.frame.get()
        while frame and frame[0] is not self._task:
            frame = frame[2]
        return frame[1] if frame else None

    def push(self, request: Context) -> None:
        current.frame.set((self._task, request, current.frame.get()))

    def pop(self) -> Context | None:
        request = self.top
        current.frame.set(self._without_top(current.frame.get()))
        return request

    def _without_top(self, frame: current.Frame | None) -> current.Frame | None:
        if frame is None:
            return None
        task, request, below = frame
        return below if task is self._task else (task, request, self._without_top(below))
