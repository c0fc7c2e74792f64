"""The base class that Celery gives a Django project's tasks."""

from typing import Any

from potatoq.app.task import Task


class DjangoTask(Task[..., Any]):
    """Every task has `delay_on_commit` already."""
