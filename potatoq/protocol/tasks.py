"""Reading a task out of a message, in either version of Celery's protocol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from potatoq.protocol.message import Message, UnreadableMessage

if TYPE_CHECKING:
    from potatoq.protocol.serialization import Codec

_NO_LIMITS = [None, None]


@dataclass(slots=True)
class Call:
    id: str
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    fields: dict[str, Any]  # everything that `task.request` shows
    eta: float | None
    expires: float | None


def read_call(message: Message, codec: Codec) -> Call:
    """Decode a message, or raise `UnreadableMessage` or one of the codec's errors."""
    headers = message.headers
    payload = codec.loads(
        message.body, message.content_type, message.content_encoding, headers.get("compression")
    )
    if isinstance(payload, dict):
        fields = _protocol_1_fields(payload, headers)
    else:
        fields = _protocol_2_fields(payload, headers)
    _add_properties(fields, message.properties)
    _check(fields)
    eta, expires = fields.get("eta"), fields.get("expires")
    return Call(
        fields["id"],
        fields["task"],
        fields["args"],
        fields["kwargs"],
        fields,
        timestamp("eta", eta) if eta else None,
        timestamp("expires", expires) if expires else None,
    )


def header_fields(message: Message) -> dict[str, Any]:
    """Return what can be known of a task whose body is unreadable."""
    fields: dict[str, Any] = {**message.headers, "args": (), "kwargs": {}, "retries": 0, "timelimit": None}
    if not is_text(fields.get("id")):
        fields["id"] = None
    _add_properties(fields, message.properties)
    return fields


def _protocol_2_fields(payload: Any, headers: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(payload, (list, tuple)) or len(payload) != 3:
        raise UnreadableMessage("the body is not [args, kwargs, workflow]")
    args, kwargs, workflow = payload
    if not (workflow is None or isinstance(workflow, dict)):
        raise UnreadableMessage("the body's third item is not an object")
    return {**headers, **(workflow or {}), "args": args, "kwargs": kwargs}


def _protocol_1_fields(payload: dict[str, Any], headers: dict[str, Any]) -> dict[str, Any]:
    # In a hybrid message, which also has protocol 2's headers, the headers win.
    fields = {"args": (), "kwargs": {}, **payload, **headers}
    fields["group"] = fields.get("group") or fields.get("taskset")
    return fields


def _add_properties(fields: dict[str, Any], properties: dict[str, Any]) -> None:
    origin = properties.get("delivery_info")
    if not isinstance(origin, dict):
        origin = {}
    fields["properties"] = properties
    fields["reply_to"] = properties.get("reply_to")
    fields["correlation_id"] = properties.get("correlation_id")
    fields["delivery_info"] = {
        "exchange": origin.get("exchange"),
        "routing_key": origin.get("routing_key"),
        "priority": properties.get("priority"),
        "redelivered": bool(origin.get("redelivered") or fields.get("redelivered")),
    }


def _id_as_text(given: Any) -> str:
    """Celery sends whatever the caller gave as `task_id`."""
    from uuid import UUID

    if not (isinstance(given, UUID) or type(given) is int or is_text(given)):
        raise UnreadableMessage("the message gives its task no id")
    return str(given)


def is_text(given: Any) -> bool:
    """JSON can carry half of a surrogate pair, which cannot be part of a key."""
    return isinstance(given, str) and given.encode(errors="ignore").decode() == given


def _check(fields: dict[str, Any]) -> None:
    if not isinstance(fields.get("task"), str):
        raise UnreadableMessage("the message names no task")
    if not (isinstance(fields.get("id"), str) and fields["id"].isascii()):
        fields["id"] = _id_as_text(fields.get("id"))
    if not (isinstance(fields["args"], (list, tuple)) and isinstance(fields["kwargs"], dict)):
        raise UnreadableMessage("args must be a list, and kwargs an object")
    if not isinstance(fields.get("retries"), int):
        if fields.get("retries") is not None:
            raise UnreadableMessage("retries is not a whole number")
        fields["retries"] = 0
    limits = fields.get("timelimit")
    if limits and limits != _NO_LIMITS and not _is_pair_of_limits(limits):
        raise UnreadableMessage("timelimit is not [hard, soft] in seconds")


def _is_pair_of_limits(limits: Any) -> bool:
    is_pair = isinstance(limits, list | tuple) and len(limits) == 2
    return is_pair and all(isinstance(limit, int | float | None) for limit in limits)


def timestamp(field: str, value: Any) -> float:
    try:
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(value)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (TypeError, ValueError, OverflowError):
        raise UnreadableMessage(f"{field} is not an ISO 8601 time") from None
