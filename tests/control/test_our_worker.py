import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from potatoq.app.control import control_topic
from potatoq.exceptions import SoftTimeLimitExceeded
from potatoq.protocol.message import Message
from tests.support.wait import until


@pytest.mark.parametrize(
    ("command", "arguments", "advice"),
    [
        (None, {}, "Use one of active"),
        (["ping"], {}, "There is no command"),
        ("revoke", {}, "task_id"),
        ("revoke", {"task_id": "id", "terminate": True, "signal": "SIGNOPE"}, "SIGTERM"),
        ("revoke_by_stamped_headers", {"headers": ["no value"]}, "name=value"),
        ("rate_limit", {"task_name": "controlled.add", "rate_limit": "fast"}, "100/m"),
        ("time_limit", {"task_name": "controlled.add", "hard": -1}, "seconds"),
        ("pool_grow", {"n": -1}, "from 0 to"),
        ("pool_grow", {"n": 10**6}, "from 0 to"),
        ("pool_shrink", {"n": 1}, "one must be left"),
        ("pool_restart", {"modules": ["not_a_module"]}, "not_a_module"),
        ("add_consumer", {"queue": None}, "name of a queue"),
        ("objgraph", {}, "no graph"),
        ("unserializable", {}, "cannot be serialized"),
    ],
)
def test_a_bad_command_gets_an_error_that_says_why(ours, command, arguments, advice):
    assert advice in ours.tell("broadcast", command, arguments)["error"]
    assert ours.send("add", 1, 2).get(60) == 3


def test_messages_that_are_no_commands_are_skipped(ours):
    bodies = [
        [],
        {},
        {"method": "ping", "arguments": [1]},
        {"method": "ping", "reply_to": 3},
        {"method": "ping", "destination": 3},
        {"method": "ping", "pattern": "(", "matcher": "pcre"},
        {"method": "shutdown", "destination": "someone@test"},
    ]
    broadcast, topic = ours.app.broker.broadcast, control_topic(ours.app)
    for body in [b"{", *(json.dumps(body).encode() for body in bodies)]:
        broadcast.send(topic, "", Message(body, "application/json", "utf-8", {"clock": "late"}, {}))
    broadcast.send(topic, "", Message(b"N.", "application/x-python-serialize", "binary", {}, {}))
    assert ours.ask("ping") == {"ok": "pong"}
    assert ours.send("add", 1, 2).get(60) == 3


def test_a_slow_command_of_the_app_delays_nothing_else(ours):
    gate = ours.processes.directory / "slow"
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ours.tell, "broadcast", "slow", {"name": gate.name})
        try:
            until(gate.with_suffix(".waiting").exists)
            assert ours.ask("ping") == {"ok": "pong"}
            assert ours.send("add", 1, 2).get(60) == 3
        finally:
            gate.touch()
        assert answer.result() == "slow"


def test_arguments_are_shown_as_their_reprs_say(ours):
    with ours.holding(kwargs={"password": "hunter2"}, kwargsrepr="{'password': ***}"):
        assert ours.ask("active")[0]["kwargs"] == "{'password': ***}"


def test_a_pool_restart_lets_the_running_task_finish(ours):
    before = ours.send("process_id").get(60)
    with ours.holding() as result:
        assert ours.tell("pool_restart") == {"ok": "reload started"}
    assert result.get(60)
    assert ours.send("process_id").get(60) != before


def test_a_new_time_limit_applies_to_the_next_run(ours):
    ours.tell("time_limit", "controlled.hold_in_time", soft=0.2)
    with pytest.raises(SoftTimeLimitExceeded):
        ours.send("hold_in_time", "never").get(60)
    assert "controlled.hold_in_time [soft_time_limit=0.2]" in ours.ask("registered", "soft_time_limit")


def test_a_task_may_not_wait_for_another(ours):
    with pytest.raises(RuntimeError, match=r"Never call result\.get\(\)"):
        ours.send("wait_for_another").get(60)


def test_a_rate_limit_for_all_is_stored_and_can_be_reset(ours):
    def limit():
        return [line for line in ours.ask("registered") if line.startswith("controlled.limited")]

    # As a Celery client sends it, with nothing stored beforehand.
    ours.control.broadcast("rate_limit", {"task_name": "controlled.limited", "rate_limit": "1/h"})
    assert limit() == ["controlled.limited [rate_limit=1/h]"]
    assert ours.control.rate_limits() == {"controlled.limited": "1/h"}
    first, second = ours.send("limited"), ours.send("limited")
    until(lambda: first.ready() and ours.app.broker.inspection.depth("celery").throttled == 1)
    ours.control.reset_rate_limit("controlled.limited")
    assert second.get(60) == "ran"
    assert (limit(), ours.control.rate_limits()) == (["controlled.limited [rate_limit=100/s]"], {})


def test_the_command_line_knows_the_apps_own_commands(ours):
    done = ours.processes.run(
        "potatoq", "-A", "controlled", "inspect", "double", "21", "-t", "60", "-d", "one@test"
    )
    assert "one@test says 42" in done.stdout


def test_it_listens_again_after_its_connection_is_cut(ours):
    ours.app.backend.client.client_kill_filter(_type="pubsub")
    until(lambda: ours.control.ping(["one@test"], timeout=0.2))
    assert ours.process.alive()
