"""Celery's result records, and references to results."""

from datetime import UTC, datetime
from typing import Any

from kombu.exceptions import DecodeError

from potatoq import states

Record = dict[str, Any]

_COMPRESSED = b"\0celery-compressed\0"


class ResultBase:
    """A handle on a result. Records hold it as `((id, parent), members)`."""

    parent: Any = None

    def as_tuple(self) -> tuple[Any, Any]:
        raise NotImplementedError


def new_record(task_id: str, state: str, result: Any, traceback: str | None, request: Any) -> Record:
    # The status comes first, where a script can read it without parsing the rest.
    record = {
        "status": state,
        "result": result,
        "traceback": traceback,
        "children": children_of(request),
        "date_done": datetime.now(UTC).isoformat() if state in states.READY_STATES else None,
        "task_id": task_id,
    }
    # A Celery client finds its waiter by this field, so a UUID must go back as a UUID.
    sent_id = getattr(request, "correlation_id", task_id)
    if sent_id != task_id and str(sent_id) == task_id:
        record["task_id"] = sent_id
    if group := getattr(request, "group", None):
        record["group_id"] = group
    if parent := getattr(request, "parent_id", None):
        record["parent_id"] = parent
    return record


def checked_record(decoded: Any) -> Record:
    # `update_state(meta=...)` stores None for the state, and some apps number theirs.
    if not (isinstance(decoded, dict) and isinstance(decoded.get("status", ()), str | int | None)):
        raise DecodeError("What is stored under the task's id is no result: it has no status.")
    return decoded


def children_of(request: Any) -> list[Any]:
    children = getattr(request, "children", None)
    return [child.as_tuple() for child in children] if children else []


def extended_fields(request: Any) -> Record:
    """Return what `result_extended` adds to a record."""
    fields = {
        "name": getattr(request, "task", None),
        "args": getattr(request, "args", None),
        "kwargs": getattr(request, "kwargs", None),
        "worker": getattr(request, "hostname", None),
        "retries": getattr(request, "retries", None),
        "queue": (getattr(request, "delivery_info", None) or {}).get("routing_key"),
    }
    stamps = getattr(request, "stamps", None)
    if not stamps:
        return fields
    names = request.stamped_headers or ()
    return {**{name: stamps[name] for name in names if name in stamps}, "stamped_headers": names, **fields}


def frame_compressed(body: bytes, compression: str) -> bytes:
    return _COMPRESSED + compression.encode() + b"\0" + body


def unframe(payload: bytes) -> tuple[bytes, str | None]:
    """Return a stored payload's body, and its compression if it has any."""
    if not payload.startswith(_COMPRESSED):
        return payload, None
    compression, _, body = payload[len(_COMPRESSED) :].partition(b"\0")
    return body, compression.decode(errors="replace")
