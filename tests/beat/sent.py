"""What beats have published to a Redis queue that nobody consumes."""

import base64
import json
from datetime import datetime
from itertools import pairwise


class Sent:
    def __init__(self, client):
        self.client = client

    def messages(self, label=None, queue="celery"):
        """Return the headers, oldest first, with the arguments added. `label` is the first argument."""
        found = []
        for envelope in map(json.loads, reversed(self.client.lrange(queue, 0, -1))):
            args, kwargs, _ = json.loads(base64.b64decode(envelope["body"]))
            if label is None or args[:1] == [label]:
                found.append({**envelope["headers"], "args": args, "kwargs": kwargs})
        return found

    def due_times(self, label=None):
        return [datetime.fromisoformat(message["potatoq_due"]) for message in self.messages(label)]

    def gaps(self, label=None):
        return [(later - earlier).total_seconds() for earlier, later in pairwise(self.due_times(label))]

    def count(self, label=None):
        return len(self.messages(label))
