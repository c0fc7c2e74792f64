"""Records, roles and revokes with nothing but RabbitMQ. Times are those of each writer's clock."""

import heapq
import time
from collections.abc import Collection, Sequence
from typing import Any

from potatoq.brokers.rabbitmq.log import Log
from potatoq.brokers.rabbitmq.publisher import Publisher
from potatoq.brokers.rabbitmq.server import Server
from potatoq.brokers.shared_state import Swap
from potatoq.exceptions import ImproperlyConfigured

MAX_REVOKES = 400_000  # a snapshot of them all must fit in one message
_SKEW_SECONDS = 600  # a snapshot keeps what has just lapsed, which a slower clock still counts


class Facts:
    """What the log's entries add up to. Applying one must not depend on who does it, or when."""

    def __init__(self, saved: Any) -> None:
        records, roles, revokes = saved or ({}, {}, {})
        self.records: dict[str, dict[str, str]] = records
        self.roles: dict[str, tuple[str, float]] = roles  # the leader, and the end of its term
        self.revokes: dict[str, float] = revokes

    def apply(self, kind: str, arguments: list[Any]) -> Any:
        return getattr(self, f"_{kind}")(*arguments)

    def snapshot(self) -> Any:
        past = time.time() - _SKEW_SECONDS
        self.roles = {role: term for role, term in self.roles.items() if term[1] > past}
        self.revokes = {key: end for key, end in self.revokes.items() if end > past}
        records = {space: dict(records) for space, records in self.records.items() if records}
        return records, dict(self.roles), dict(self.revokes)

    def leader(self, role: str, now: float) -> str | None:
        leader, end = self.roles.get(role, (None, 0))
        return leader if end > now else None

    def any_revoked(self, keys: Collection[str]) -> bool:
        now = time.time()
        return any(self.revokes.get(key, 0) > now for key in keys)

    def revoked(self) -> list[str]:
        now = time.time()
        return [key for key, end in self.revokes.items() if end > now]

    def _write(self, space: str, key: str, value: str | None) -> None:
        if value is None:
            self.records.get(space, {}).pop(key, None)
        else:
            self.records.setdefault(space, {})[key] = value

    def _swap(self, space: str, swaps: list[list[Any]]) -> list[bool]:
        applied = []
        for key, expected, value in swaps:
            applied.append(self.records.get(space, {}).get(key) == expected)
            if applied[-1]:
                self._write(space, key, value)
        return applied

    def _lead(self, role: str, candidate: str, now: float, seconds: float) -> bool:
        if won := self.leader(role, now) in (None, candidate):
            self.roles[role] = candidate, now + seconds
        return won

    def _resign(self, role: str, candidate: str) -> None:
        if self.leader(role, 0) == candidate:
            del self.roles[role]

    def _revoke(self, keys: list[str], end: float) -> None:
        self.revokes.update({key: max(end, self.revokes.get(key, 0)) for key in keys})

    def _unrevoke(self, keys: list[str]) -> None:
        for key in keys:
            self.revokes.pop(key, None)


class LogStore:
    """The part of `SharedState` that a Redis or SQL store would otherwise supply."""

    def __init__(self, server: Server, publisher: Publisher) -> None:
        self.log = Log(server, publisher, Facts)

    def now(self) -> float:
        return time.time()

    def read(self, space: str) -> dict[str, str]:
        return self.log.read(lambda facts: dict(facts.records.get(space, {})))

    def write(self, space: str, key: str, value: str | None) -> None:
        self.log.append("write", space, key, value)

    def swap(self, space: str, swaps: Sequence[Swap]) -> list[bool]:
        return list(self.log.append("swap", space, [(swap.key, swap.expected, swap.value) for swap in swaps]))

    def lead(self, role: str, candidate: str, seconds: float) -> bool:
        is_open = self.leader(role) in (None, candidate)  # those who stand by write nothing
        return is_open and bool(self.log.append("lead", role, candidate, time.time(), seconds))

    def resign(self, role: str, candidate: str) -> None:
        self.log.append("resign", role, candidate)

    def leader(self, role: str) -> str | None:
        return self.log.read(lambda facts: facts.leader(role, time.time()))

    def revoke(self, keys: Collection[str], seconds: float) -> None:
        def overflows(facts: Facts) -> bool:
            return (
                len(facts.revokes) + len(keys) > MAX_REVOKES and len({*facts.revoked(), *keys}) > MAX_REVOKES
            )

        if self.log.read(overflows):
            raise ImproperlyConfigured(
                f"RabbitMQ alone remembers at most {MAX_REVOKES:,} revokes. Set state_url to a Redis or "
                "SQL store, or lower task_revoke_retention."
            )
        self.log.append("revoke", list(keys), time.time() + seconds)

    def unrevoke(self, keys: Collection[str]) -> None:
        self.log.append("unrevoke", list(keys))

    def any_revoked(self, keys: Collection[str]) -> bool:
        return self.log.read(lambda facts: facts.any_revoked(keys))

    def revoked(self, limit: int) -> list[str]:
        return self.log.read(lambda facts: heapq.nlargest(limit, facts.revoked(), facts.revokes.__getitem__))
