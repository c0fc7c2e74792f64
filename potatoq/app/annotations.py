"""`task_annotations`: changing tasks' attributes from the settings."""

from collections.abc import Mapping
from typing import Any

from potatoq.utils.functional import maybe_list
from potatoq.utils.imports import named_in


def attributes_for(task: Any, annotations: Any) -> dict[str, Any]:
    """Return the first annotation for this task, and over it, as on Celery, the first for all tasks."""
    sources = [
        named_in("task_annotations", item)() if isinstance(item, str) else item
        for item in maybe_list(annotations) or ()
    ]
    named = (s.get(task.name) if isinstance(s, Mapping) else _ask(s, "annotate", task) for s in sources)
    general = (s.get("*") if isinstance(s, Mapping) else _ask(s, "annotate_any") for s in sources)
    return {**next(filter(None, named), {}), **next(filter(None, general), {})}


def _ask(source: object, method: str, *args: Any) -> Any:
    return getattr(source, method)(*args) if hasattr(source, method) else None
