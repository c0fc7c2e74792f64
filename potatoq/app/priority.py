"""The two meanings of `priority`: a rank that is the same everywhere, or the broker's own number."""

from typing import Any

from potatoq.protocol.message import MAX_RANK

AMQP_SCHEMES = ("amqp", "pyamqp", "librabbitmq")


def checked_rank(priority: Any) -> int:
    if not isinstance(priority, int) or abs(priority) > MAX_RANK:
        raise ValueError(
            f"priority is {priority!r}. It must be a whole number from -100 to 100, higher first."
        )
    return int(priority)


def nearest_step(rank: int, broker_url: str) -> int:
    """Return the priority that a Celery worker treats most like this rank. Both agree on 0."""
    if broker_url.startswith(AMQP_SCHEMES):  # 9 is first, and nothing comes after 0
        return round(max(rank, 0) * 9 / MAX_RANK)
    return 3 * round(max(-rank, 0) * 3 / MAX_RANK)  # 0, 3, 6 and 9, and nothing comes before 0
