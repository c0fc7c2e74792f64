from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from potatoq import Potatoq, exceptions
from potatoq.brokers.broadcast import Topic
from potatoq.protocol.message import Message


def capture_while(app, action, limit, **options):
    events, listening = [], Event()
    receiver = app.events.Receiver(None, {"*": events.append}, **options)
    receiver.on_iteration = listening.set
    with ThreadPoolExecutor() as pool:
        capture = pool.submit(receiver.capture, limit, timeout=30)
        assert listening.wait(30)
        action()
        capture.result()
    return events


def test_a_batch_travels_as_one_message_and_other_groups_are_left_out(redis_url):
    app = Potatoq(broker=redis_url)

    def send():
        with app.events.Dispatcher(hostname="w@h", groups=["task"], buffer_group=["task"]) as dispatcher:
            for kind in ("worker-heartbeat", "task-started", "task-progress"):
                dispatcher.send(kind, uuid="a")

    first, second = capture_while(app, send, limit=1)
    assert (first["type"], second["type"], second["hostname"]) == ("task-started", "task-progress", "w@h")
    assert first["clock"] < second["clock"]


def test_a_receiver_skips_what_it_cannot_read_and_what_it_did_not_ask_for(redis_url):
    app = Potatoq(broker=redis_url)

    def send():
        for body in (b"{", b'[1, {"no": "type"}]'):
            message = Message(body, "application/json", "utf-8", {}, {})
            app.broker.broadcast.send(Topic("event", "celeryev"), "worker.bad", message)
        for kind in ("task-started", "worker-online"):
            app.events.Dispatcher().send(kind)

    assert [event["type"] for event in capture_while(app, send, 3, routing_key="worker.#")] == [
        "worker-online"
    ]
    with pytest.raises(TimeoutError):
        app.events.Receiver().capture(timeout=0.01)


def test_events_wait_out_an_outage_unless_told_not_to(redis_url, redis_proxy):
    events = Potatoq(broker=redis_proxy.url).events
    dispatcher = events.Dispatcher()
    redis_proxy.refuse()
    dispatcher.send("task-started", uuid="a")
    with pytest.raises(exceptions.OperationalError), events.default_dispatcher() as impatient:
        impatient.send("task-started", uuid="b")
    redis_proxy.heal()
    assert capture_while(Potatoq(broker=redis_url), dispatcher.flush, limit=1)[0]["uuid"] == "a"
