"""Bad input gets an error that names its cause."""

import math
import time
import uuid

import kombu
import pytest

from potatoq.brokers.rabbitmq import wire
from potatoq.brokers.rabbitmq.publisher import Shipment
from potatoq.brokers.values import Outgoing, Park, Route
from potatoq.exceptions import BrokerUnavailable, ImproperlyConfigured, PublishError
from potatoq.protocol.message import UnreadableMessage
from tests.brokers.rabbitmq.helpers import queue, task_for
from tests.contract.harness import PATIENCE, letter, message, task


def test_a_wrong_password_is_named_and_not_shown(harness, rabbitmq_url):
    broker = harness.open(url=rabbitmq_url.replace(":guest@", ":hunter2@"))
    for action in (broker.check, lambda: broker.publish([task("t")], PATIENCE)):
        with pytest.raises(ImproperlyConfigured, match="refused the login of 'guest'") as caught:
            action()
        assert "hunter2" not in str(caught.value)


def test_a_missing_virtual_host_is_named(harness, rabbitmq_server):
    with pytest.raises(ImproperlyConfigured, match=r"vhost 'absent'.*add_vhost"):
        harness.open(url=rabbitmq_server.url("absent")).check()


def test_an_unescaped_password_is_named_and_not_shown(harness):
    with pytest.raises(ImproperlyConfigured, match="Percent-encode") as caught:
        harness.open(url="amqp://me:hun/ter2@127.0.0.1:1//")
    assert "hun" not in str(caught.value)


def test_a_missing_permission_is_named(harness, vhost):
    restricted = harness.open(url=vhost.url_of_user(r"^(q|amq\.default)$"))
    assert restricted.publish([task("t")], PATIENCE) == {}
    with pytest.raises(PublishError, match=r"ACCESS_REFUSED.*'other'"):
        restricted.publish([task("t", "other")], PATIENCE)
    with pytest.raises(ImproperlyConfigured, match=r"ACCESS_REFUSED.*\^potatoq"):
        restricted.check()


def test_a_limit_on_connections_is_an_outage(harness, vhost):
    vhost.server.api("PUT", f"vhost-limits/{vhost.name}/max-connections", '{"value": 0}')
    with pytest.raises(PublishError, match="connection limit"):
        harness.broker.publish([task("t")], PATIENCE, retry=False)
    with pytest.raises(BrokerUnavailable, match="connection limit"):
        harness.broker.check()


@pytest.mark.parametrize(
    ("impossible", "cause"),
    [
        (queue(queue_arguments={"x-queue-type": "quorum", "x-max-priority": 9}), "x-max-priority"),
        (kombu.Queue("q", kombu.Exchange("q", "x-delayed-message")), "unknown exchange type"),
        (kombu.Queue("q", kombu.Exchange("q"), "k" * 256), "255 bytes"),
        (kombu.Queue("é" * 128), "255 bytes"),
        (queue(queue_arguments={"x-odd": uuid.UUID(int=7)}), "cannot carry"),
    ],
    ids=["argument", "missing plugin", "long key", "long name", "odd argument"],
)
def test_a_queue_that_cannot_be_declared_is_refused_for_good(harness, impossible, cause):
    worker = harness.worker("other")
    harness.publish(task("t", "other"))
    with pytest.raises(PublishError, match=cause):
        worker.finish(worker.claim(), follow_ups=[task_for(impossible)])
    with pytest.raises(ImproperlyConfigured, match=cause):
        harness.worker(impossible)


@pytest.mark.parametrize("number", [math.inf, -math.inf, math.nan])
def test_a_header_that_is_not_finite_is_carried_or_refused_for_good(harness, number):
    worker = harness.worker()
    harness.publish("t")
    try:
        worker.finish(worker.claim(), follow_ups=[task("next", timelimit=[number, None])])
    except PublishError as error:
        assert "infinity or NaN" in str(error)
    else:
        assert worker.take(1) == ["next"]


@pytest.mark.parametrize("history", [[1], [{"queue": "potatoq.delay.0", "reason": "expired", "count": 1}]])
def test_a_header_that_rabbitmq_takes_for_its_own_does_not_stop_a_delayed_task(harness, history):
    harness.publish(task("t", due=time.time() + 1, **{"x-death": history}))
    assert harness.worker().take(1) == ["t"]


def test_a_message_is_said_to_be_in_doubt_only_if_it_was_sent(harness, proxy):
    broker = harness.open(url=proxy.url)
    proxy.lose_reply_to(b"proj.add")
    with pytest.raises(PublishError, match="may still arrive"):
        broker.publish([task("t")], PATIENCE, retry=False)
    proxy.refuse()
    with pytest.raises(PublishError, match=r"Cannot reach(?!.*may still arrive)"):
        broker.publish([task("t")], PATIENCE, retry=False)


def test_a_full_queue_is_named(harness):
    small = queue(max_length=1, queue_arguments={"x-overflow": "reject-publish"})
    harness.publish(task_for(small, "first"))
    with pytest.raises(PublishError, match="length limit"):
        harness.broker.publish([task_for(small, "second")], PATIENCE, retry=False)


@pytest.mark.parametrize(
    ("outgoing", "cause"),
    [
        (Outgoing(message("t"), Route("", "absent")), "no queue 'absent'"),
        (Outgoing(message("t"), Route("absent", "key")), "no exchange 'absent'"),
        (task("t", note="x" * 200_000), "frame_max"),
        (task("t", secret=uuid.UUID(int=7)), "cannot carry"),
        (task("t", priority=256), "0 to 255"),
        (task("t", "é" * 128), "255 bytes"),
    ],
    ids=["no queue", "no exchange", "large headers", "odd header", "priority", "long name"],
)
def test_a_message_that_cannot_be_sent_says_why_and_harms_no_other(harness, outgoing, cause):
    with pytest.raises(PublishError, match=cause):
        harness.publish(outgoing)
    harness.publish("next")
    assert harness.worker().take(1) == ["next"]


def test_headers_that_python_cannot_read_are_dead_lettered_whole(harness):
    worker = harness.worker()
    table = b"\x04whenT" + (2**62).to_bytes(8)
    properties = b"\x20\0" + len(table).to_bytes(4) + table
    harness.broker.publisher.send(Shipment([wire.Packet("", "q", properties, b"body")]))
    delivery = worker.claim()
    with pytest.raises(UnreadableMessage, match="headers"):
        harness.broker.decode(delivery.raw)
    assert worker.finish(delivery, fate=letter(delivery, "l"))
    assert wire.split(harness.broker.dead_letters.find("l")[0].raw)[1:] == (properties, b"body")


def test_a_message_with_no_room_for_our_headers_is_kept_instead_of_parked(harness):
    worker, outgoing = harness.worker(), task("t", note="")
    spare = 131072 - 20 - len(wire.packet(outgoing.message, "", "q").properties)
    outgoing.message.headers["note"] = "x" * spare
    harness.publish(outgoing)
    delivery = worker.claim()
    assert worker.finish(delivery, fate=Park(delivery.claimed_at + 3, harness.broker.decode(delivery.raw)))
    (kept,) = harness.broker.dead_letters.find("t")
    assert (kept.reason, kept.raw) == ("undeliverable", delivery.raw)
