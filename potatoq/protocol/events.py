"""Celery's monitoring events."""

import time
from typing import Any

EventFields = dict[str, Any]


def Event(type: str, _fields: EventFields | None = None, **fields: Any) -> EventFields:
    """Return an event of this type, stamped with the present time unless it has one."""
    return {"timestamp": time.time(), **(_fields or {}), **fields, "type": type}


def group_from(type: str) -> str:
    """Return the group of an event type: `task` for `task-sent`."""
    return type.partition("-")[0]


def utcoffset() -> int:
    """Return this host's whole hours west of UTC, by which Celery's monitors shift timestamps."""
    return -time.localtime().tm_gmtoff // 3600
