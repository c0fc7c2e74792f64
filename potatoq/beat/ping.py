"""Answering `inspect ping`, for as long as the scheduler makes progress."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from kombu.matcher import match

from potatoq.beat import logger
from potatoq.brokers.broadcast import Topic
from potatoq.exceptions import BrokerUnavailable
from potatoq.protocol.message import Message
from potatoq.utils.nodenames import default_nodename, host_format

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq
    from potatoq.beat.leadership import Leadership

LISTEN_SECONDS = 0.5


@contextmanager
def answering_pings(app: Potatoq, hostname: str | None, leadership: Leadership) -> Iterator[None]:
    node = _Node(app, host_format(default_nodename(hostname, "celerybeat")), leadership)
    thread = threading.Thread(target=node.listen, name="potatoq-beat-ping", daemon=True)
    thread.start()
    try:
        yield
    finally:
        node.stopping.set()
        thread.join()


class _Node:
    def __init__(self, app: Potatoq, name: str, leadership: Leadership) -> None:
        self.app, self.name, self.leadership = app, name, leadership
        self.stopping = threading.Event()

    def listen(self) -> None:
        topic = Topic("control", f"{self.app.conf.control_exchange}.pidbox")
        while not self.stopping.is_set():
            try:
                with closing(
                    self.app.broker.broadcast.listen(topic, "", f"{self.name}.{topic.exchange}")
                ) as ear:
                    logger.info("Answering pings as %s.", self.name)
                    while not self.stopping.is_set():
                        if message := ear.receive(LISTEN_SECONDS):
                            self._answer(message)
            except BrokerUnavailable:  # the leadership thread reports it
                self.stopping.wait(LISTEN_SECONDS)
            except Exception:
                logger.exception("Could not answer a remote control request.")
                self.stopping.wait(LISTEN_SECONDS)

    def _answer(self, message: Message) -> None:
        codec, conf = self.app.codec, self.app.conf
        request = codec.loads(message.body, message.content_type, message.content_encoding)
        if request.get("method") != "ping" or not request.get("reply_to") or not self._is_for_us(request):
            return
        limit = conf.beat_remote_control_max_tick_age
        limit = self.leadership.stuck_after if limit is None else limit
        if limit and time.monotonic() - self.leadership.progress > limit:
            logger.warning("Not answering a ping: the scheduler has been stuck for over %g s.", limit)
            return
        body, content_type, encoding, _ = codec.dumps({self.name: {"ok": "pong"}}, conf.task_serializer)
        reply = Message(body, content_type, encoding, {"ticket": request.get("ticket"), "clock": 0}, {})
        address = request["reply_to"]
        self.app.broker.broadcast.send(Topic("reply", address["exchange"]), address["routing_key"], reply)

    def _is_for_us(self, request: dict[str, Any]) -> bool:
        if request.get("destination"):
            return self.name in request["destination"]
        return not request.get("pattern") or bool(
            match(self.name, request["pattern"], request.get("matcher"))
        )
