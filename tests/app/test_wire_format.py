"""The same calls, made on real Celery and on Potatoq, leave the same messages in Redis."""

import base64
import json

from tests.support.marks import compares_with_newest_celery

PRODUCER = """
    import os
    from datetime import UTC, datetime
    from decimal import Decimal
    from kombu import Exchange, Queue
    from {package} import Celery

    app = Celery("proj", broker=os.environ["BROKER"])
    app.conf.task_queues = [Queue("celery"), Queue("feeds", Exchange("news", "topic"), "feed.#")]
    app.conf.task_routes = {{"mail.*": {{"queue": "mail", "priority": 3}}}}
    def nothing(*args, **kwargs): ...
    plain = app.task(nothing, name="plain")
    limited = app.task(nothing, name="mail.send", time_limit=9, soft_time_limit=8, ignore_result=True)
    far = datetime(2020, 1, 2, 3, 4, 5, tzinfo=UTC)
    calls = [
        (plain, {{}}),
        (plain, dict(args=(1, "two", [3.0, None]), kwargs={{"at": far, "price": Decimal("1.5"), "é": b"x"}})),
        (plain, dict(args=[[[[[1]]]], {{"a": (1,)}}])),
        (limited, {{}}),
        (plain, dict(eta=far, expires=far, shadow="alias", priority=6, time_limit=5)),
        (plain, dict(eta=datetime(2020, 1, 1), headers={{"tenant": "a"}}, colour="red")),
        (plain, dict(link=plain.s(1), link_error=[plain.si()], chain=[plain.s()], chord=plain.s())),
        (plain, dict(group_id="g", group_index=2, root_id="r", parent_id="p", retries=2, reply_to="me")),
        (plain, dict(stamped_headers=["tenant"], tenant="a")),
        (plain, dict(args=(1,), compression="gzip")),
        (plain, dict(args=(1,), serializer="msgpack")),
        (plain, dict(queue="feeds", routing_key="feed.rss")),
        (plain, dict(delivery_mode="transient")),
    ]
    for number, (task, options) in enumerate(calls):
        task.apply_async(task_id=f"id-{{number}}", **options)
    app.send_task("elsewhere", (1,), task_id="sent")
"""


def published_by(package, processes, redis_url, redis_client):
    processes.python(PRODUCER.format(package=package), env={"BROKER": redis_url})
    messages = {}
    for key in redis_client.scan_iter(_type="list"):
        for raw in redis_client.lrange(key, 0, -1):
            message = json.loads(raw)
            headers, properties = message["headers"], message["properties"]
            assert headers.pop("origin").startswith("gen") and properties.pop("delivery_tag")
            assert (headers.pop("potatoq_sent_at", None) is None) == (package == "celery")
            properties["reply_to"] = len(properties["reply_to"])
            messages[headers["id"]] = {**message, "list": key, "body": base64.b64decode(message["body"])}
    redis_client.flushdb()
    return messages


@compares_with_newest_celery
def test_messages_equal_those_of_celery(processes, redis_url, redis_client):
    theirs = published_by("celery", processes, redis_url, redis_client)
    ours = published_by("potatoq", processes, redis_url, redis_client)
    assert len(theirs) == 14 and ours.keys() == theirs.keys()
    for task_id in theirs:
        assert ours[task_id] == theirs[task_id]
