"""The idle waiting of one worker.

Redis hands a pushed message to the client that has blocked longest, so a worker that was only woken
and then claimed would starve beside a Celery worker. Each list therefore has a blocking move to an
inbox of this worker, from which a woken slot takes the message. A bell covers our private keys.
"""

import selectors
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from potatoq.brokers.redis.faults import RedisFull
from potatoq.brokers.redis.link import Command, Link
from potatoq.brokers.redis.plan import batches
from potatoq.brokers.redis.scripts import bundled
from potatoq.brokers.redis.store import Store
from potatoq.exceptions import BrokerUnavailable

_ATTEND = bundled("attend")
# The longest that a queue goes without a look, which mends any lost wake-up.
_TEND_SECONDS = 1.0
_LONGEST_BLOCK = 2.0
_QUEUES_PER_SCRIPT = 25


@dataclass(slots=True, eq=False)
class _Wait:
    """One blocking command, on a connection of its own."""

    queue: str | None  # None for the bell
    commands: tuple[Command, ...]
    link: Link
    unanswered: int = 0
    sent_at: float = 0.0
    descriptor: int = -1


class Watcher:
    """Used by one thread."""

    def __init__(self, store: Store, consumer: str) -> None:
        self._store = store
        self._consumer = consumer
        self._block = min(store.config.lease_seconds / 4, _LONGEST_BLOCK)
        self._selector = selectors.DefaultSelector()
        self._waits: list[_Wait] = []
        self._unarmed: list[_Wait] = []
        self._refused: list[_Wait] = []  # by a full Redis; tending finds their work meanwhile
        self._bells: dict[bytes, str] = {}
        self._tend_at: dict[str, float] = {}
        self._check_at = 0.0
        self.queues: Sequence[str] = ()

    def watch(self, queues: Sequence[str]) -> None:
        dropped = [queue for queue in self.queues if queue not in queues]
        self._end([wait for wait in self._waits if wait.queue not in queues])
        added = [wait for queue in queues if queue not in self.queues for wait in self._list_waits(queue)]
        self._bells = {self._store.layout.queue(queue).bell: queue for queue in queues}
        if queues:
            added.append(_Wait(None, (("BLPOP", *self._bells, self._block),), self._store.server.link()))
        self._waits += added
        self._unarmed += added
        self.queues, self._tend_at = queues, dict.fromkeys(queues, 0.0)
        self.tend(dropped, 0)

    def wait(self, free_slots: int, descriptors: Sequence[int], deadline: float) -> list[str]:
        """Return the queues to wake slots for, or none when a descriptor is readable or time is up."""
        for descriptor in descriptors:
            self._selector.register(descriptor, selectors.EVENT_READ)
        try:
            return self._wait(free_slots, deadline)
        except BaseException:
            self._start_over()
            raise
        finally:
            for descriptor in descriptors:
                self._selector.unregister(descriptor)

    def tend(self, queues: Sequence[str], free_slots: int) -> list[str]:
        """Empty our inboxes and do what is due. Return a queue's name for each free slot that has work."""
        ready: dict[str, int] = {}
        for batch in batches(queues, _QUEUES_PER_SCRIPT):
            plan, positions = self._store.plan(), {}
            for queue in batch:
                plan.empty_inboxes(queue, self._consumer)
                positions[queue] = plan.step("tend", plan.queue(queue), free_slots)
            replies, now = self._store.run(plan), monotonic()
            for queue, position in positions.items():
                ready[queue], microseconds = replies[position]
                if queue in self._tend_at:
                    self._tend_at[queue] = now + min(microseconds / 1e6, _TEND_SECONDS)
        rounds = range(min(max(ready.values(), default=0), free_slots))
        return [queue for turn in rounds for queue, count in ready.items() if count > turn][:free_slots]

    def close(self) -> bool:
        """Return whether it is certain that nothing can reach an inbox any more."""
        certain = self._end(self._waits)
        self._selector.close()
        return certain

    def _wait(self, free_slots: int, deadline: float) -> list[str]:
        while True:
            now = monotonic()
            found = self.tend([queue for queue, at in self._tend_at.items() if at <= now], free_slots)
            if free_slots and not found:
                self._arm()
            pause = 0 if found else min(deadline, now + _TEND_SECONDS, *self._tend_at.values()) - monotonic()
            events = [key.data for key, _ in self._selector.select(max(pause, 0))]
            found += [queue for wait in events if wait and (queue := self._read(wait))]
            self._check_pulse()
            if surplus := set(found[free_slots:]).difference(found[:free_slots]):
                self.tend(list(surplus), 0)
            if found[:free_slots] or None in events or monotonic() >= deadline:
                return found[:free_slots]

    def _list_waits(self, queue: str) -> list[_Wait]:
        keys, lease = self._store.layout.queue(queue), self._store.config.lease_seconds
        attend = ("EVAL", _ATTEND.source, 1, keys.inboxes, self._consumer, lease)
        return [
            _Wait(
                queue,
                (attend, ("BLMOVE", source, inbox, "RIGHT", "LEFT", self._block)),
                self._store.server.link(),
            )
            for source, inbox in zip(
                keys.lists, self._store.layout.inboxes(queue, self._consumer), strict=True
            )
        ]

    def _arm(self) -> None:
        while self._unarmed:
            wait = self._unarmed.pop()
            wait.link.send(*wait.commands)
            wait.unanswered, wait.sent_at = len(wait.commands), monotonic()
            if wait.descriptor < 0:
                wait.descriptor = wait.link.fileno()
                self._selector.register(wait.descriptor, selectors.EVENT_READ, wait)

    def _read(self, wait: _Wait) -> str | None:
        """Take a wait's replies, and return its queue if a message has reached the inbox."""
        try:
            replies = wait.link.receive()
        except BrokerUnavailable as error:
            if wait.unanswered and not isinstance(error, RedisFull):
                raise
            # A server that closes a connection that was not in use has not failed.
            self._forget(wait)
            if wait not in self._unarmed:
                self._refused.append(wait)
            return None
        wait.unanswered -= len(replies)
        if wait.unanswered or not replies:
            return None
        self._unarmed.append(wait)
        if replies[-1] is not None and wait.queue is None:
            self._tend_at[self._bells[replies[-1][0]]] = 0.0
        return None if replies[-1] is None else wait.queue

    def _check_pulse(self) -> None:
        if (now := monotonic()) < self._check_at:
            return
        self._check_at = now + _TEND_SECONDS
        self._unarmed += self._refused
        self._refused = []
        for wait in self._waits:
            overdue = wait.unanswered and now > wait.sent_at + self._block + wait.link.patience
            if overdue and not wait.link.readable(0):
                raise BrokerUnavailable(f"Redis at {self._store.server.address} has stopped answering.")

    def _start_over(self) -> None:
        for wait in self._waits:
            self._forget(wait)
        self._unarmed, self._refused = list(self._waits), []
        # A move may have happened though its reply was lost.
        self._tend_at = dict.fromkeys(self.queues, 0.0)

    def _forget(self, wait: _Wait) -> None:
        self._unregister(wait)
        wait.link.close()
        wait.unanswered = 0

    def _unregister(self, wait: _Wait) -> None:
        if wait.descriptor >= 0:
            with suppress(KeyError):
                self._selector.unregister(wait.descriptor)
            wait.descriptor = -1

    def _end(self, waits: list[_Wait]) -> bool:
        deadline, confirmed = monotonic() + _LONGEST_BLOCK, True
        for wait in waits:
            self._unregister(wait)
            confirmed &= wait.link.hang_up(deadline)
        ended = set(waits)
        self._waits, self._unarmed, self._refused = (
            [wait for wait in group if wait not in ended]
            for group in (self._waits, self._unarmed, self._refused)
        )
        return confirmed
