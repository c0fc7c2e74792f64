"""A server that is slow, locked or no longer the primary."""

from contextlib import closing

import pytest

from potatoq.brokers.values import Settlement, StoredResult
from potatoq.exceptions import BrokerUnavailable, PublishError
from potatoq.protocol.ids import new_id
from tests.brokers.sql.helpers import application_connection, claim, drain, execute, lane_on, send, task
from tests.support.wait import until

WAITING = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


def slow_down_inserts(url, seconds, table="potatoq_messages"):
    execute(
        url,
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS "
        f"'BEGIN PERFORM pg_sleep({seconds}); RETURN NEW; END';"
        f"CREATE TRIGGER slow BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION slow()",
    )


def test_a_finish_may_outlast_the_timeout_while_the_server_makes_progress(connect, postgres_url):
    broker = connect(postgres_url, connect_timeout=3)
    send(broker, "parent")
    lane = lane_on(broker)
    finish = Settlement(claim(lane), follow_ups=[task(str(number)) for number in range(3000)])
    slow_down_inserts(postgres_url, 0.001)

    assert lane.turn([finish], []) == ([True], [])
    assert broker.inspection.depth("q").ready == 3000


def test_the_server_gets_more_time_to_store_a_large_result(connect, postgres_url):
    broker = connect(postgres_url, connect_timeout=3)
    send(broker, "running")
    lane = lane_on(broker)
    finish = Settlement(claim(lane), results=[StoredResult("key", bytes(20 * 2**20), "SUCCESS", 60)])
    slow_down_inserts(postgres_url, 3.1, "potatoq_results")

    assert lane.turn([finish], []) == ([True], [])


def test_a_publish_ends_by_its_deadline_although_the_server_makes_progress(connect, postgres_url):
    broker = connect(postgres_url)
    broker.check()
    slow_down_inserts(postgres_url, 0.001)
    with pytest.raises(PublishError, match="no answer in time"):
        broker.publish([task(str(number)) for number in range(3000)], timeout=1)


def test_an_attempt_that_meets_a_lock_leaves_nothing_waiting_on_the_server(connect, postgres_url):
    send(connect(postgres_url), "accepted")
    lane = lane_on(connect(postgres_url, connect_timeout=2))
    with closing(application_connection(postgres_url)) as maintenance:
        maintenance.execute("LOCK potatoq_messages")
        with pytest.raises(BrokerUnavailable):
            lane.turn([], [new_id()])
        until(lambda: not execute(postgres_url, WAITING))
    assert drain(connect(postgres_url)) == ["accepted"]


def test_a_url_with_several_hosts_finds_the_primary(connect, postgres_url, own_postgres):
    own_postgres.sql(f"CREATE DATABASE {postgres_url.rpartition('/')[2]}")
    own_postgres.kill()
    (own_postgres.directory / "data" / "standby.signal").touch()
    own_postgres.start()
    both = postgres_url.replace("@", f"@127.0.0.1:{own_postgres.port},")

    connect(both).publish([task("a")], timeout=30, retry=False)

    assert drain(connect(postgres_url)) == ["a"]
