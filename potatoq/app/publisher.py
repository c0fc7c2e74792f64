"""Turning a call into a message of Celery's protocol 2, and handing that to the broker."""

from __future__ import annotations

import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from potatoq import current, signals
from potatoq.app import transactions
from potatoq.app.call_options import (
    checked_arguments,
    checked_links,
    checked_rank,
    expiry,
    moment_after,
    moment_at,
    nearest_step,
    warn_if_misspelt,
)
from potatoq.app.defining.options import read_option, report_no_effect
from potatoq.app.running import policies
from potatoq.brokers import open_broker
from potatoq.brokers.outbox import open_outbox
from potatoq.brokers.values import Outgoing, Route
from potatoq.protocol.message import RANK_HEADER, SENT_HEADER, Message
from potatoq.utils.nodenames import anon_nodename
from potatoq.utils.reprs import bounded_repr

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq
    from potatoq.app.task import Task
    from potatoq.brokers.contract import Broker

_DELIVERY_MODES = {"transient": 1, "persistent": 2}
# Options for Kombu's producer. Here every publish is mandatory, confirmed and bound by one deadline.
_KOMBU_OPTIONS = frozenset({"mandatory", "immediate", "confirm_timeout", "event_dispatcher"})

_Queued = dict[Any, list[Outgoing]]  # by the backend that is to say QUEUED for them


class _Gathering(NamedTuple):
    publisher: Publisher
    messages: list[Outgoing]
    queued: _Queued
    on_commit: set[bool]  # what the calls have asked for


_gathering: ContextVar[_Gathering | None] = ContextVar("potatoq.gathering", default=None)


class _Defaults:
    """The settings that every publish reads."""

    def __init__(self, app: Potatoq) -> None:
        conf = app.conf
        self.serializer, self.compression = conf.task_serializer, conf.task_compression
        self.timeout, self.retry = conf.task_publish_timeout, conf.task_publish_retry
        self.delivery_mode, self.repr_levels = conf.task_default_delivery_mode, conf.task_repr_maxlevels
        self.inherits_priority = conf.task_inherit_parent_priority
        self.sends_events = conf.task_send_sent_event
        self.on_commit = conf.enqueue_on_commit
        self.has_reply_queue = app.has_reply_queue
        self.revision = conf.revision


class Publisher:
    def __init__(self, app: Potatoq, broker: Broker | None = None) -> None:
        self.app, self._other_broker = app, broker
        self._defaults = _Defaults(app)
        self._by_url: dict[str, Publisher] = {}

    @property
    def broker(self) -> Broker:
        return self._other_broker or self.app.broker

    def _through(self, connection: Any) -> Publisher:
        """Return the publisher for the broker that a caller's Kombu connection leads to."""
        url = connection.as_uri(include_password=True)
        if url == self.app.connection_for_write().as_uri(include_password=True):
            return self
        if url not in self._by_url:
            config = replace(
                self.app.broker.config,
                url=url,
                transport_options=connection.transport_options,
                use_ssl=connection.ssl,
            )
            self._by_url[url] = Publisher(self.app, open_broker(config))
        return self._by_url[url]

    def send_over(self, connection: Any, *call: Any) -> str:
        """As `send`, over a Kombu connection or inside the transaction of a database connection."""
        if hasattr(connection, "as_uri"):
            return self._through(connection).send(*call)
        with self.joining(connection):
            return self.send(*call)

    @contextmanager
    def joining(self, connection: Any) -> Iterator[None]:
        """Publish inside the open transaction of a database connection."""
        # Whatever held the message back would publish it outside the transaction.
        gathering, outbox = _gathering.set(None), open_outbox.set(None)
        try:
            with transactions.ignored(), self.broker.joining(connection):
                yield
        finally:
            open_outbox.reset(outbox)
            _gathering.reset(gathering)

    def in_open_transaction(self, on_commit: bool | None = None) -> AbstractContextManager[object]:
        """Let what the block stores beside its messages join a framework's transaction, if they do."""
        transaction = transactions.current()
        if transaction is None or _gathering.get() or open_outbox.get():
            return nullcontext()
        wanted = self.app.conf.enqueue_on_commit if on_commit is None else on_commit
        return transaction.joined_by(self.broker) if wanted else nullcontext()

    def send(
        self,
        name: str,
        args: Any,
        kwargs: Any,
        task_id: str,
        task: Task[..., Any] | None,
        options: dict[str, Any],
    ) -> str:
        """Publish one call, and return its id, or that of the task of which it is a duplicate.

        `options` are routed and hold no None. Each step takes its own out, and the rest become properties.
        """
        if self._defaults.revision != self.app.conf.revision:
            self._defaults = _Defaults(self.app)
        defaults, take = self._defaults, options.pop
        timeout, retry = take("timeout", defaults.timeout), take("retry", defaults.retry)
        policy = take("retry_policy", None)
        retry = retry and (policy is None or _allows_retries(policy))
        on_commit = take("enqueue_on_commit", defaults.on_commit)
        serializer = take("serializer", defaults.serializer)
        compression = take("compression", defaults.compression)
        body = _body(args, kwargs, options)
        headers = self._headers(name, task_id, body, options)
        unique = policies.take_unique_key(name, task, body, headers, options)
        due = self._schedule(headers, options)
        properties = self._properties(task_id, headers, options)
        route = self.app.amqp.take_address(options)
        if options:
            properties.update(_own_properties(options))
        if signals.before_task_publish.receivers:
            _announce(name, body, headers, properties, route, policy)
        data, content_type, encoding, compressed = self.app.codec.dumps(body, serializer, compression)
        if compressed:
            headers["compression"] = compressed
        if defaults.has_reply_queue and properties["reply_to"] == self.app.oid and not current.request():
            route = replace(route, declare=(*route.declare, self.app.backend.reply_queue))
        outgoing = Outgoing(Message(data, content_type, encoding, headers, properties), route, due, unique)
        duplicates = self._dispatch(outgoing, self._backend_to_tell(task, headers), timeout, retry, on_commit)
        if signals.after_task_publish.receivers or signals.task_sent.receivers:
            _confirm(name, body, headers, route)
        return duplicates.get(task_id, task_id)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Gather what the block publishes, and send it in one step, unless the block raises."""
        outer = _gathering.get()
        if (outer and outer.publisher is self) or self._outbox_messages() is not None:
            yield
            return
        with self._gather() as gathered:
            yield
        if gathered.messages:
            timeout, retry = self._defaults.timeout, self._defaults.retry
            self._publish(gathered.messages, gathered.queued, timeout, retry, any(gathered.on_commit))

    @contextmanager
    def capture(self) -> Iterator[list[Outgoing]]:
        """Yield a list of what the block publishes. Sending it is up to the caller."""
        with self._gather() as gathered:
            yield gathered.messages

    @contextmanager
    def _gather(self) -> Iterator[_Gathering]:
        gathering = _Gathering(self, [], {}, set())
        previous = _gathering.set(gathering)
        try:
            yield gathering
        finally:
            _gathering.reset(previous)

    def _headers(self, name: str, task_id: str, body: Any, options: dict[str, Any]) -> dict[str, Any]:
        take, amqp, levels = options.pop, self.app.amqp, self._defaults.repr_levels
        parent, stamped = current.request(), take("stamped_headers", None)
        headers = {
            "lang": "py",
            "task": name,
            "id": task_id,
            "shadow": take("shadow", None),
            "eta": None,
            "expires": None,
            "group": take("group_id", None),
            "group_index": take("group_index", None),
            "retries": take("retries", 0),
            "timelimit": [_limit("time_limit", options), _limit("soft_time_limit", options)],
            "root_id": take("root_id", None) or (parent and (parent.root_id or parent.id)) or task_id,
            "parent_id": take("parent_id", None) or (parent and parent.id),
            "argsrepr": _shown(take("argsrepr", None), body[0], amqp.argsrepr_maxsize, levels),
            "kwargsrepr": _shown(take("kwargsrepr", None), body[1], amqp.kwargsrepr_maxsize, levels),
            "origin": take("origin", None) or anon_nodename(),
            "ignore_result": take("ignore_result", None),
            "replaced_task_nesting": take("replaced_task_nesting", 0),
            "stamped_headers": stamped,
            "stamps": {stamp: take(stamp, None) for stamp in stamped} if stamped else {},
        }
        if "headers" in options:
            headers.update(take("headers"))
        headers[SENT_HEADER] = time.time()
        return headers

    def _schedule(self, headers: dict[str, Any], options: dict[str, Any]) -> float | None:
        """Set the `eta` header, and return when the message is due if that is not yet."""
        countdown, eta = options.pop("countdown", None), options.pop("eta", None)
        if not (countdown or eta):
            return None
        headers["eta"], due = (
            moment_after(self.app, "countdown", countdown) if countdown else moment_at(self.app, "eta", eta)
        )
        return due if due > time.time() else None

    def _properties(self, task_id: str, headers: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        queue = options.get("queue")
        mode = (
            options.pop("delivery_mode", None)
            or (queue and queue.exchange.delivery_mode)
            or self._defaults.delivery_mode
        )
        properties = {
            "correlation_id": task_id,
            "reply_to": options.pop("reply_to", None) or self.app.thread_oid,
            "delivery_mode": _DELIVERY_MODES.get(mode) or int(mode),
            "priority": self._priority(headers, options),
        }
        if "expires" in options:
            headers["expires"], moment = expiry(self.app, options.pop("expires"))
            properties["expiration"] = str(max(0, round((moment - time.time()) * 1000)))
        return properties

    def _priority(self, headers: dict[str, Any], options: dict[str, Any]) -> Any:
        """Return the `priority` property, and set the rank where there is one."""
        priority, as_received = options.pop("priority", None), options.pop("broker_priority", None)
        if as_received is not None:
            return as_received
        if priority is None:
            return self._inherited_priority(headers)
        if not self.app.defaults.ranked_priority:
            return priority
        headers[RANK_HEADER] = checked_rank(priority)
        return nearest_step(priority, self.broker.config.url)

    def _inherited_priority(self, headers: dict[str, Any]) -> Any:
        parent = current.request() if self._defaults.inherits_priority else None
        if parent is None:
            return 0
        if rank := parent.get(RANK_HEADER):
            headers[RANK_HEADER] = rank
        return (parent.delivery_info or {}).get("priority") or 0

    def _backend_to_tell(self, task: Task[..., Any] | None, headers: dict[str, Any]) -> Any:
        """Return the backend that should say QUEUED, if any should."""
        if headers["ignore_result"] is not False or headers["retries"] or not self.app.defaults.tracks_queued:
            return None
        return (task or self.app).backend

    def _dispatch(
        self, outgoing: Outgoing, backend: Any, timeout: float, retry: bool, on_commit: bool
    ) -> Mapping[str, str]:
        gathering = _gathering.get()
        if gathering and gathering.publisher is self:
            gathering.messages.append(outgoing)
            gathering.on_commit.add(on_commit)
            if backend:
                gathering.queued.setdefault(backend, []).append(outgoing)
            return {}
        queued = {backend: [outgoing]} if backend else {}
        held = self._outbox_messages()
        if held is None:
            return self._publish([outgoing], queued, timeout, retry, on_commit)
        _mark_queued(queued)
        held.append(outgoing)
        if self._defaults.sends_events and (outbox := open_outbox.get()):
            outbox.after_finish.append(partial(self.announce_sent, [outgoing]))
        return {}

    def _outbox_messages(self) -> list[Outgoing] | None:
        outbox = open_outbox.get()
        return outbox.messages if outbox and outbox.broker is self.broker else None

    def _publish(
        self, messages: Sequence[Outgoing], queued: _Queued, timeout: float, retry: bool, on_commit: bool
    ) -> Mapping[str, str]:
        if transactions.find and on_commit and (transaction := transactions.current()):
            return transaction.publish(
                self, messages, partial(self._publish_now, messages, queued, timeout, retry)
            )
        return self._publish_now(messages, queued, timeout, retry)

    def _publish_now(
        self, messages: Sequence[Outgoing], queued: _Queued, timeout: float, retry: bool
    ) -> Mapping[str, str]:
        duplicates = self.broker.publish(messages, timeout, retry)
        if queued:
            _mark_queued(queued, duplicates)
        if self._defaults.sends_events:
            self.announce_sent([each for each in messages if each.message.task_id not in duplicates])
        return duplicates

    def report_captured(self, published: Sequence[Outgoing]) -> None:
        """Record QUEUED and tell monitors, once the caller of `capture` has published what it got."""
        sent = [each for each in published if self._was_no_duplicate(each)]
        queued: _Queued = {}
        for outgoing in sent:
            headers = outgoing.message.headers
            if backend := self._backend_to_tell(self.app.tasks.get(headers["task"]), headers):
                queued.setdefault(backend, []).append(outgoing)
        if sent:
            self.announce_sent(sent)
        _mark_queued(queued)

    def _was_no_duplicate(self, outgoing: Outgoing) -> bool:
        task_id = outgoing.message.task_id
        return not outgoing.unique or self.broker.state.reserve(outgoing.unique, task_id) == task_id

    def announce_sent(self, published: Sequence[Outgoing]) -> None:
        """Send `task-sent` events, if the app asks for them."""
        if self._defaults.sends_events:
            from potatoq.events.sent import announce_sent

            announce_sent(self.app, published)


def _mark_queued(queued: _Queued, duplicates: Container[str] = ()) -> None:
    """Record the state. A backend never lets it replace one that a fast worker has already stored."""
    for backend, messages in queued.items():
        sent = [outgoing for outgoing in messages if outgoing.message.task_id not in duplicates]
        if sent:
            delay = max(0, max(outgoing.due or 0 for outgoing in sent) - time.time())
            backend.mark_as_queued([outgoing.message.task_id for outgoing in sent], delay)


def _allows_retries(policy: Mapping[str, Any]) -> bool:
    if policy.get("max_retries") == 0:
        return False
    report_no_effect(
        "retry_policy", "Publishing is tried until task_publish_timeout, unless max_retries is 0."
    )
    return True


def _body(args: Any, kwargs: Any, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    (args, kwargs), take = checked_arguments(args, kwargs), options.pop
    workflow = {
        "callbacks": checked_links("link", take("link")) if "link" in options else None,
        "errbacks": checked_links("link_error", take("link_error")) if "link_error" in options else None,
        "chain": take("chain", None),
        "chord": take("chord", None),
    }
    return args, kwargs, workflow


def _own_properties(options: dict[str, Any]) -> dict[str, Any]:
    for option in options:
        warn_if_misspelt(option)
    return {key: value for key, value in options.items() if key not in _KOMBU_OPTIONS}


def _shown(given: str | None, value: Any, limit: int, levels: int | None) -> str:
    if given is not None:
        return given
    return bounded_repr(value, limit, levels) if value else repr(value)


def _limit(option: str, options: dict[str, Any]) -> float | None:
    # A worker could only dead-letter a message whose limit is not a number.
    return read_option(option, options.pop(option)) if option in options else None


def _announce(
    name: str, body: Any, headers: dict[str, Any], properties: dict[str, Any], route: Route, retry_policy: Any
) -> None:
    signals.before_task_publish.send(
        sender=name,
        body=body,
        exchange=route.exchange,
        routing_key=route.routing_key,
        declare=list(route.declare),
        headers=headers,
        properties=properties,
        retry_policy=retry_policy or {},
    )


def _confirm(name: str, body: Any, headers: dict[str, Any], route: Route) -> None:
    signals.after_task_publish.send(
        sender=name, body=body, headers=headers, exchange=route.exchange, routing_key=route.routing_key
    )
    signals.task_sent.send(
        sender=name,
        task_id=headers["id"],
        task=name,
        args=body[0],
        kwargs=body[1],
        eta=headers["eta"],
        taskset=headers["group"],
    )
