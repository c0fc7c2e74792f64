"""The work of each frequent operation, counted by the database, does not grow with a backlog."""

import os

import pytest
from kombu import Queue

from potatoq.brokers.values import RateGate, Settlement
from potatoq.protocol.ids import new_id
from tests.brokers.sql.helpers import claim, copy_messages, execute, send
from tests.support.wait import until

BACKLOG = 5000
GATE = RateGate("slow", 0.001)
ROWS_READ = """
    SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid)
    FROM pg_stat_user_tables AS t WHERE relname = 'potatoq_messages'
"""
OTHER_SESSIONS = (
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
)


def a_worker_s_round(broker):
    consumer = broker.consumer("worker")
    consumer.consume([Queue("q")])
    lane = consumer.lane()
    send(broker, "plain", "gated", priority=1)
    doorbell, bell_push = os.pipe()
    assert consumer.wait(2, doorbell, 30) == ["q", "q"]
    os.close(doorbell)
    os.close(bell_push)
    _, [gated] = lane.turn([Settlement(claim(lane))], [new_id()])
    consumer.renew([gated.token])
    lane.admit(gated, broker.decode(gated.raw), [GATE])
    broker.upkeep(["q"], recover=True)
    assert broker.inspection.queues() == ["q"]
    consumer.close()


def sqlite_instructions(broker, url):
    ticks = []
    broker.state.now()
    broker.database._session.connection.set_progress_handler(lambda: ticks.append(1), 1)
    a_worker_s_round(broker)
    return len(ticks)


def postgres_rows_read(broker, url):
    def total():
        broker.close()  # a session reports its counts as it ends
        until(lambda: not execute(url, OTHER_SESSIONS))
        return execute(url, ROWS_READ)[0][0]

    before = total()
    a_worker_s_round(broker)
    return total() - before


@pytest.mark.parametrize("analyzed", [False, True], ids=["stale statistics", "fresh statistics"])
def test_ready_delayed_and_throttled_backlogs_cost_a_worker_nothing(broker, url, analyzed):
    a_worker_s_round(broker)
    a_worker_s_round(broker)  # the gate has a line from here on
    for state, gate in (("ready", "NULL"), ("delayed", "NULL"), ("throttled", "'rate:slow'")):
        copy_messages(url, BACKLOG, state, gate)
    if analyzed:
        execute(url, "ANALYZE")

    work = (sqlite_instructions if url.startswith("sqlite") else postgres_rows_read)(broker, url)

    assert 0 < work < BACKLOG
