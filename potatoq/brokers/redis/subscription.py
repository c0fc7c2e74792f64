"""A connection that listens to channels, and notices when the server has gone silent."""

import re
from collections.abc import Collection
from time import monotonic

from potatoq.brokers.redis.link import Link
from potatoq.exceptions import BrokerUnavailable


def literal(channel: str) -> str:
    """Return the pattern that matches only this channel."""
    return re.sub(r"([*?\[\]\\])", r"\\\1", channel)


class Subscription:
    def __init__(self, link: Link, patterns: Collection[str]) -> None:
        """Return once subscribed."""
        self.link = link
        self._early: list[list[bytes]] = []
        self._heard_at = monotonic()
        self._pinged_at: float | None = None
        link.send(("PSUBSCRIBE", *patterns))
        while sum(reply[0] == b"psubscribe" for reply in self._early) < len(patterns):
            self._early += link.receive()

    def read(self, timeout: float) -> list[tuple[str, bytes]]:
        """Return pattern and payload of the messages that have come. It may return none before `timeout`."""
        if self.link.fileno() < 0:
            raise BrokerUnavailable("The subscription to Redis was lost.")
        replies, self._early = self._early, []
        if self.link.readable(0 if replies else min(timeout, self.link.patience)):
            replies += self.link.receive()
            self._heard_at, self._pinged_at = monotonic(), None
        else:
            self._check_pulse()
        return [(reply[1].decode(), reply[3]) for reply in replies if reply[0] == b"pmessage"]

    def _check_pulse(self) -> None:
        now = monotonic()
        if self._pinged_at is None and now - self._heard_at >= self.link.patience:
            self._pinged_at = now
            self.link.send(("PING",))
        elif self._pinged_at is not None and now - self._pinged_at >= self.link.patience:
            self.link.close()
            raise BrokerUnavailable("Redis has stopped answering on a subscription.")
