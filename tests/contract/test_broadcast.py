from contextlib import closing

import pytest

from potatoq.brokers.broadcast import Topic
from tests.contract.harness import PATIENCE, message

CONTROL = Topic("control", "celery.pidbox")
REPLY = Topic("reply", "reply.celery.pidbox")
EVENT = Topic("event", "celeryev")


@pytest.fixture
def listen(harness):
    def listen(topic, key, queue):
        return harness.enter_context(closing(harness.open().broadcast.listen(topic, key, queue)))

    return listen


def heard(listener, count):
    """Return the ids of the next messages, once it is clear that no more follow."""
    ids = [listener.receive(PATIENCE).task_id for _ in range(count)]
    assert listener.receive(0.05) is None
    return ids


def test_every_listener_gets_each_control_message_in_order(broker, listen):
    listeners = [listen(CONTROL, "", f"{name}.celery.pidbox") for name in "ab"]
    for name in ("first", "second"):
        broker.broadcast.send(CONTROL, "", message(name))
    assert [heard(listener, 2) for listener in listeners] == [["first", "second"]] * 2


def test_a_message_keeps_its_body_and_headers(broker, listen):
    listener, sent = listen(CONTROL, "", "a.celery.pidbox"), message("m", clock=7)
    broker.broadcast.send(CONTROL, "", sent)
    received = listener.receive(PATIENCE)
    assert (received.body, received.content_type, received.headers["clock"]) == (
        sent.body,
        "application/json",
        7,
    )


def test_a_late_listener_misses_what_was_sent_before(broker, listen):
    broker.broadcast.send(CONTROL, "", message("early"))
    broker.broadcast.send(REPLY, "a", message("early"))
    assert listen(CONTROL, "", "a.celery.pidbox").receive(0.05) is None
    assert listen(REPLY, "a", "a.reply.celery.pidbox").receive(0) is None


def test_another_exchange_is_not_heard(broker, listen):
    listener = listen(CONTROL, "", "a.celery.pidbox")
    broker.broadcast.send(Topic("control", "other.pidbox"), "", message("other"))
    broker.broadcast.send(CONTROL, "", message("ours"))
    assert heard(listener, 1) == ["ours"]


def test_a_reply_reaches_only_its_caller(broker, listen):
    listeners = {key: listen(REPLY, key, f"{key}.reply.celery.pidbox") for key in "ab"}
    for key in "aba":
        broker.broadcast.send(REPLY, key, message(f"for {key}"))
    assert heard(listeners["a"], 2) == ["for a", "for a"]
    assert heard(listeners["b"], 1) == ["for b"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("#", ["task.sent", "worker.online", "worker.a.b", "worker"]),
        ("worker.*", ["worker.online"]),
        ("worker.#", ["worker.online", "worker.a.b", "worker"]),
        ("task.sent", ["task.sent"]),
        ("*.online", ["worker.online"]),
    ],
)
def test_events_are_chosen_by_pattern(broker, listen, pattern, expected):
    listener = listen(EVENT, pattern, "celeryev.monitor")
    for key in ("task.sent", "worker.online", "worker.a.b", "worker"):
        broker.broadcast.send(EVENT, key, message(key))
    assert heard(listener, len(expected)) == expected
