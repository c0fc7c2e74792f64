"""Making a revoke hold, whether or not any worker hears of it."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kombu.exceptions import ContentDisallowed, DecodeError

from potatoq import states
from potatoq.exceptions import BackendError
from potatoq.protocol.message import UnreadableMessage
from potatoq.protocol.stamps import stamp_keys
from potatoq.utils.functional import in_seconds

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq

logger = logging.getLogger(__name__)


def listed_ids(task_id: Any) -> list[str]:
    """Return one id, or several, as a list. A result handle or a UUID stands for its text."""
    several = isinstance(task_id, Iterable) and not isinstance(task_id, str)
    return [str(each) for each in (task_id if several else [task_id]) if each]


def store_revoked_ids(app: Potatoq, task_ids: list[str]) -> None:
    """Store the revokes, and have the tasks among them that are delayed settled at once."""
    broker, retention = app.broker, in_seconds(app.conf.task_revoke_retention)
    if not task_ids:
        return
    broker.state.revoke(task_ids, retention)
    delayed = broker.inspection.expedite(task_ids)
    if not delayed:
        return
    ended = set()
    for entry in delayed:
        with suppress(UnreadableMessage):
            ended.add(broker.decode(entry.raw).task_id)
    wait = max(entry.due for entry in delayed) - broker.state.now()
    broker.state.revoke(ended, retention + max(wait, 0))
    mark_unstarted_as_revoked(app, list(ended))


def mark_unstarted_as_revoked(app: Potatoq, task_ids: list[str]) -> None:
    """Release whoever waits for a task that is still in a queue. One that runs keeps its state."""
    try:
        records = app.backend.get_task_metas(task_ids) if app.backend.enabled else {}
        for task_id, record in records.items():
            if record["status"] in states.UNREADY_STATES - {states.STARTED}:
                app.backend.mark_as_revoked(task_id, "revoked")
    except (BackendError, ContentDisallowed, DecodeError) as error:
        logger.warning("The revoke holds, and a worker will record it: %s", error)


def store_revoked_stamps(app: Potatoq, stamps: Mapping[str, Any]) -> None:
    if keys := stamp_keys(dict(stamps)):
        app.broker.state.revoke(keys, in_seconds(app.conf.task_revoke_retention))
