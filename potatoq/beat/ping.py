"""Answering `inspect ping`, for as long as the scheduler makes progress."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from potatoq.app.control import control_topic
from potatoq.beat import logger
from potatoq.brokers.broadcast import Topic
from potatoq.exceptions import BrokerUnavailable
from potatoq.protocol import control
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
        topic = control_topic(self.app)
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
        command = control.read_command(control.body_of(message, codec))
        if command.method != "ping" or not (address := command.reply_to) or not command.addresses(self.name):
            return
        limit = conf.beat_remote_control_max_tick_age
        limit = self.leadership.stuck_after if limit is None else limit
        if limit and time.monotonic() - self.leadership.progress > limit:
            logger.warning("Not answering a ping: the scheduler has been stuck for over %g s.", limit)
            return
        pong, headers = {self.name: {"ok": "pong"}}, {"ticket": command.ticket, "clock": 0}
        reply = control.transient_message(codec, conf.task_serializer, pong, headers)
        self.app.broker.broadcast.send(Topic("reply", address["exchange"]), address["routing_key"], reply)
