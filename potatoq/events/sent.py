"""The `task-sent` events of a publisher."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kombu.exceptions import EncodeError

from potatoq.exceptions import BrokerUnavailable, ImproperlyConfigured

if TYPE_CHECKING:
    from potatoq.brokers.values import Outgoing

logger = logging.getLogger(__name__)


def announce_sent(app: Any, published: Sequence[Outgoing]) -> None:
    """It never raises: the broker has the tasks, and an error would make the caller send them twice."""
    batched = ["task"] if len(published) > 1 else []
    try:
        with app.events.Dispatcher(buffer_while_offline=False, buffer_group=batched) as dispatcher:
            for outgoing in published:
                dispatcher.send("task-sent", **_fields(outgoing))
    except (BrokerUnavailable, EncodeError, ImproperlyConfigured) as error:
        logger.warning("Monitors were not told of published tasks: %s", error)


def _fields(outgoing: Outgoing) -> dict[str, Any]:
    headers, route = outgoing.message.headers, outgoing.route
    return {
        "uuid": headers.get("id"),
        "name": headers.get("task"),
        "args": headers.get("argsrepr"),
        "kwargs": headers.get("kwargsrepr"),
        **{name: headers.get(name) for name in ("root_id", "parent_id", "retries", "eta", "expires")},
        "queue": route.declare[0].name if route.declare else route.routing_key,
        "exchange": route.exchange,
        "routing_key": route.routing_key,
    }
