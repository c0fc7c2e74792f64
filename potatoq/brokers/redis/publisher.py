"""Putting messages into Redis, alone or as part of a plan."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from potatoq.brokers.redis.address import number
from potatoq.brokers.redis.faults import RedisFull
from potatoq.brokers.redis.layout import label, name_of
from potatoq.brokers.redis.link import Link
from potatoq.brokers.redis.plan import BATCH, Plan, milliseconds
from potatoq.brokers.redis.routing import Router
from potatoq.brokers.redis.store import Store
from potatoq.brokers.values import Outgoing, UniqueKey
from potatoq.exceptions import BrokerUnavailable, PublishError
from potatoq.protocol import envelope

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
# Redis checks its timeouts ten times a second, so a WAIT ends later than asked.
_TIMER_SLACK = 0.3


class Routed(NamedTuple):
    outgoing: Outgoing
    queues: Sequence[str]  # none for a fanout exchange
    list_index: int
    raw: bytes


class Publisher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._layout = store.layout
        self._pool = store.server.pool
        self._replicas = int(number(store.options, "wait_for_replicas", 0))
        self.router = Router(store.layout)

    def publish(self, batch: Sequence[Outgoing], timeout: float, retry: bool) -> dict[str, str]:
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        owners: dict[str, str] = {}
        unsent: list[Routed] | None = None
        while True:
            try:
                link = self._pool.take(deadline)
                try:
                    if len(batch) == 1 and self._push_if_plain(link, batch[0]):
                        return owners
                    if unsent is None:
                        unsent = self.route(link, batch)
                    while unsent:
                        self._send(link, unsent[:BATCH], owners)
                        del unsent[:BATCH]
                    return owners
                finally:
                    self._pool.give_back(link)
            except BrokerUnavailable as error:
                if not retry or isinstance(error, RedisFull) or time.monotonic() + pause >= deadline:
                    raise PublishError(f"The broker did not confirm the task. {error}") from error
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def route(self, link: Link, batch: Sequence[Outgoing]) -> list[Routed]:
        """Route and pack every message, so that one without a queue is refused before any is sent."""
        routed, route, queues = [], None, None
        for outgoing in batch:
            if queues is None or (outgoing.route is not route and outgoing.route != route):
                route = outgoing.route
                queues = self.router.resolve(link, route)
            message = outgoing.message
            raw = envelope.pack(message, outgoing.route.exchange, outgoing.route.routing_key)
            routed.append(
                Routed(outgoing, queues, self._layout.list_index(message.properties.get("priority")), raw)
            )
        return routed

    def check_targets(self, plan: Plan, batch: Sequence[Routed]) -> None:
        """Make a plan fail before its first write if a target is not a list. Redis cannot roll back."""
        for key in {self._layout.queue(queue).lists[one.list_index] for one in batch for queue in one.queues}:
            plan.command("LLEN", key)

    def add(self, plan: Plan, routed: Routed) -> tuple[int | None, int | None]:
        """Add a message to a plan. Return where its unique key's owner and its listeners will be."""
        if unique := routed.outgoing.unique:
            with plan.guard("own", *self.ownership(plan, unique, routed.outgoing.message.task_id)) as owner:
                return owner, self._add_pushes(plan, routed)
        return None, self._add_pushes(plan, routed)

    def ownership(self, plan: Plan, unique: UniqueKey, task_id: str) -> tuple[int, str, int]:
        return plan.key(self._layout.ours("unique", unique.key)), label(task_id), milliseconds(unique.seconds)

    def _add_pushes(self, plan: Plan, routed: Routed) -> int | None:
        outgoing, queues, list_index, raw = routed
        if not queues:
            channel = self._layout.channel(outgoing.route.exchange, outgoing.route.routing_key)
            return plan.step("broadcast", channel, raw)
        rank, task_id, due = outgoing.message.rank, label(outgoing.message.task_id), outgoing.due or 0
        for queue in queues:
            if rank or due:
                plan.step("push", plan.queue(queue), list_index + 1, int(rank), task_id, due, raw)
            else:
                plan.command("LPUSH", self._layout.queue(queue).lists[list_index], raw)
        return None

    def _push_if_plain(self, link: Link, outgoing: Outgoing) -> bool:
        """The short way for the usual `.delay()`: one message, straight to a queue's list."""
        message, route = outgoing.message, outgoing.route
        if route.exchange or outgoing.due or outgoing.unique or message.rank or self._replicas:
            return False
        lists = self._layout.queue(self.router.resolve(link, route)[0]).lists
        key = lists[self._layout.list_index(message.properties.get("priority"))]
        link.call(b"LPUSH", key, envelope.pack(message, "", route.routing_key))
        return True

    def _send(self, link: Link, batch: list[Routed], owners: dict[str, str]) -> None:
        pushes: dict[bytes, list[bytes]] = {}
        for outgoing, queues, list_index, raw in batch:
            if outgoing.due or outgoing.unique or not queues or outgoing.message.rank:
                self._send_plan(link, batch, owners)
                break
            for queue in queues:
                pushes.setdefault(self._layout.queue(queue).lists[list_index], []).append(raw)
        else:
            link.pipeline([(b"LPUSH", key, *envelopes) for key, envelopes in pushes.items()])
        if self._replicas:
            self._wait_for_replicas(link)

    def _send_plan(self, link: Link, batch: list[Routed], owners: dict[str, str]) -> None:
        plan = self._store.plan(even_if_full=False)
        self.check_targets(plan, batch)
        positions = [self.add(plan, routed) for routed in batch]
        replies = plan.run(link)
        for (outgoing, *_), (owner, listeners) in zip(batch, positions, strict=True):
            if owner and name_of(replies[owner]) != outgoing.message.task_id:
                owners[outgoing.message.task_id] = name_of(replies[owner])
            elif listeners and not replies[listeners]:
                raise PublishError(
                    f"No worker listens to the fanout exchange {outgoing.route.exchange!r}, and Redis keeps "
                    "no broadcast for later. Start a worker on one of its queues first."
                )

    def _wait_for_replicas(self, link: Link) -> None:
        """Wait on the connection that wrote. Too few replicas is final: sending again only adds a copy."""
        confirmed = 0
        while confirmed < self._replicas:
            seconds = min(link.deadline - time.monotonic() - _TIMER_SLACK, link.patience / 2)
            confirmed = link.call("WAIT", self._replicas, milliseconds(seconds))
            if confirmed < self._replicas and link.deadline - time.monotonic() <= _TIMER_SLACK:
                raise PublishError(
                    f"Only {confirmed} of {self._replicas} replicas confirmed the task in time. The primary "
                    "has it, so it may still run. Check the replicas, or lower wait_for_replicas."
                )
