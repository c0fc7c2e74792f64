"""What a queue's last Potatoq worker does with the messages that only Potatoq can see."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq

logger = logging.getLogger("celery.worker")

_BATCH = 500


def hand_back_to_celery(app: Potatoq, queues: list[str]) -> None:
    inspection = app.broker.inspection
    depths = {queue: inspection.depth(queue) for queue in queues}
    hidden = {queue: (depth.delayed or 0) + (depth.throttled or 0) for queue, depth in depths.items()}
    if not any(hidden.values()):
        return
    replies = app.control.inspect(timeout=1).active_queues() or {}
    served = {queue["name"] for reply in replies.values() if isinstance(reply, list) for queue in reply}
    for queue, count in hidden.items():
        if count and queue in served:
            while inspection.hand_back(queue, _BATCH):
                pass
            logger.warning("Handed %d waiting messages of queue %r back to Celery's workers.", count, queue)
        elif count:
            logger.warning(
                "%d messages of queue %r wait in the broker for the next Potatoq worker. To return to "
                "Celery instead, run `potatoq migrate rollback`.",
                count,
                queue,
            )
