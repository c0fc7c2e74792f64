"""Tasks that ask the result backend whether their caller wants them to stop."""

from typing import Any

from potatoq.app.task import Task
from potatoq.result import AsyncResult

ABORTED = "ABORTED"


class AbortableAsyncResult(AsyncResult[Any]):
    def abort(self) -> None:
        self.backend.store_result(self.id, None, ABORTED)

    def is_aborted(self) -> bool:
        return self.state == ABORTED


class AbortableTask(Task[..., Any]):
    def AsyncResult(self, task_id: str, **kwargs: Any) -> AbortableAsyncResult:
        return AbortableAsyncResult(task_id, backend=self.backend, app=self.app, **kwargs)

    def is_aborted(self, task_id: str | None = None, **_: Any) -> bool:
        return self.AsyncResult(task_id or self.request.id).is_aborted()
