"""Fills a SQL broker, then prints the median seconds in which a slot finishes a message and claims the next.

Run as `python -m benchmarks.sql_claims SECONDS`.
"""

import os
import statistics
import sys
import time

from benchmarks.peers.journal import URL
from potatoq.brokers import open_broker
from potatoq.brokers.values import BrokerConfig, Settlement
from potatoq.protocol.ids import new_id
from tests.brokers.sql.helpers import claim, copy_messages, lane_on, send

TURNS = 5000

if __name__ == "__main__":
    # Waiting for the disk costs the same at any depth, and would hide a slower claim.
    broker = open_broker(BrokerConfig(URL, {"fsync": False}, connect_timeout=60))
    send(broker, new_id())
    copy_messages(URL, int(os.environ["BENCH_DELAYED"]), "delayed")
    copy_messages(URL, int(os.environ["BENCH_WAITING"]), "ready")
    lane = lane_on(broker)
    durations: list[float] = []
    delivery, deadline = claim(lane), time.monotonic() + float(sys.argv[1])
    while len(durations) < TURNS and time.monotonic() < deadline:
        began = time.perf_counter()
        _, [delivery] = lane.turn([Settlement(delivery)], [new_id()])
        durations.append(time.perf_counter() - began)
    print(statistics.median(durations))
