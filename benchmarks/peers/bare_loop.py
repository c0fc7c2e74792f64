"""The ceiling: a loop over redis-py that claims, decodes, calls and acks, and does nothing else.

Run as `python -m benchmarks.peers.bare_loop PROCESSES BATCH`. Its messages are Celery's.
"""

import base64
import json
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import redis

from benchmarks.peers.journal import URL, record

KEYS = ("ready", "leases", "held")
client = redis.Redis.from_url(URL)


def noop(number: int) -> int:
    record()
    return number


def envelope(number: int) -> str:
    task_id = str(uuid.uuid4())
    unset = ("shadow", "eta", "expires", "group", "group_index", "parent_id", "stamped_headers")
    headers = {"lang": "py", "task": "noop", "id": task_id, "root_id": task_id, **dict.fromkeys(unset)}
    call = {"argsrepr": f"({number},)", "kwargsrepr": "{}", "retries": 0, "timelimit": [None, None]}
    body = [[number], {}, dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))]
    properties = {
        **dict.fromkeys(("correlation_id", "reply_to", "delivery_tag"), task_id),
        "delivery_info": {"exchange": "", "routing_key": "celery"},
        "delivery_mode": 2,
        "priority": 0,
        "body_encoding": "base64",
    }
    return json.dumps(
        {
            "body": base64.b64encode(json.dumps(body).encode()).decode(),
            "content-encoding": "utf-8",
            "content-type": "application/json",
            "headers": {**headers, **call},
            "properties": properties,
        }
    )


def send(count: int) -> None:
    client.lpush(KEYS[0], *map(envelope, range(count)))


def work(batch: int) -> None:
    script: Any = client.script_load(Path(__file__).with_suffix(".lua").read_text())
    token, tasks = str(os.getpid()), {"noop": noop}
    while True:
        messages: Any = client.evalsha(script, len(KEYS), *KEYS, token, batch)
        for message in map(json.loads, messages):
            args, kwargs, _ = json.loads(base64.b64decode(message["body"]))
            tasks[message["headers"]["task"]](*args, **kwargs)
        if not messages:
            time.sleep(0.01)


if __name__ == "__main__":
    processes, batch = map(int, sys.argv[1:])
    for _ in range(processes - 1):
        if not os.fork():
            break
    work(batch)
