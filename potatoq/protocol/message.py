"""A message as every broker carries it: a serialized body beside readable metadata."""

from dataclasses import dataclass
from typing import Any

# The priority that a Potatoq(...) app gave: -100 to 100, higher first. Celery's own priority is
# the `priority` property, whose meaning depends on the broker.
RANK_HEADER = "potatoq_priority"
MAX_RANK = 100


@dataclass(slots=True)
class Message:
    body: bytes
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    # AMQP's properties under Kombu's names: correlation_id, reply_to, priority, delivery_info...
    properties: dict[str, Any]

    @property
    def task_id(self) -> str:
        """The id of the task inside, or "" if only the body tells."""
        return str(self.headers.get("id") or self.properties.get("correlation_id") or "")

    @property
    def rank(self) -> int:
        rank = self.headers.get(RANK_HEADER)
        return max(-MAX_RANK, min(MAX_RANK, rank)) if isinstance(rank, int) else 0


class UnreadableMessage(ValueError):
    """The bytes are not what they claim to be. The text says why, and never quotes them."""
