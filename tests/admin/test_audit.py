import json

import pytest

from potatoq.admin import audit
from tests.admin.test_failed import bury
from tests.support.commands import invoke


def test_entries_come_back_newest_first(app):
    audit.record(app, "viewer", "queue.pause", "mail")
    audit.record(app, "operator", "delayed.cancel", [f"id-{n}" for n in range(12)], "by hand")

    newest, oldest = audit.entries(app)

    assert (oldest.actor, oldest.action, oldest.target) == ("viewer", "queue.pause", "mail")
    assert newest.target.endswith("id-9 and 2 more")
    assert newest.detail == "by hand"


def test_the_oldest_entries_make_room(app, monkeypatch):
    monkeypatch.setattr(audit, "MAX_ENTRIES", 3)
    for number in range(5):
        audit.record(app, "operator", "queue.pause", str(number))

    assert [entry.target for entry in audit.entries(app)] == ["4", "3", "2"]


def test_an_entry_is_short_and_holds_no_password(app):
    audit.record(app, "operator", "queue.pause", "redis://:hunter2@host/0 \ud800" + "x" * 10_000)

    (entry,) = audit.entries(app)

    assert entry.target.startswith("redis://:**@host/0")
    assert len(entry.target) == 500


def test_an_entry_of_a_later_format_is_kept_but_not_read(app):
    app.broker.state.write(audit.SPACE, "9", json.dumps({"version": 2}))
    audit.record(app, "operator", "queue.pause", "mail")

    assert len(audit.entries(app)) == 1
    assert "9" in app.broker.state.read(audit.SPACE)


@pytest.mark.parametrize(
    ("command", "exit_code", "action", "target"),
    [
        ("queue pause mail", 0, "queue.pause", "mail"),
        ("queue resume mail", 0, "queue.resume", "mail"),
        ("purge -f -Q mail", 0, "queue.purge", "mail"),
        ("failed show t1 --reveal", 0, "failed.reveal", "t1"),
        ("failed retry t1", 0, "failed.retry", "t1"),
        ("failed purge --all -f", 0, "failed.purge", "t1"),
        ("schedule disable nightly", 0, "schedule.disable", "nightly"),
        ("schedule enable nightly", 0, "schedule.enable", "nightly"),
        ("schedule run nightly", 0, "schedule.run", "nightly"),
        ('call shop.charge --args ["hunter2"]', 0, "task.send", ""),
        ("control -t 0 -d w@test pool_grow 2", 69, "worker.pool_grow", "w@test"),
        ("control -t 0 rate_limit shop.charge 5/m", 69, "rate_limit.set", "shop.charge"),
        ("result done", 0, "result.reveal", "done"),
        ("db upgrade", 0, "db.upgrade", "broker"),
        ("inspect -t 0 active", 69, "worker.reveal", "every worker"),
    ],
)
@pytest.mark.parametrize("broker_url", ["sqlite"], indirect=True)
def test_a_command_that_changes_or_reveals_is_recorded(app, command, exit_code, action, target):
    app.conf.beat_schedule = {"nightly": {"task": "shop.charge", "schedule": 60, "args": ["hunter2"]}}
    bury(app, task_id="t1")
    app.backend.store_result("done", "hunter2", "SUCCESS")

    invoke(app, *command.split(), exit_code=exit_code)

    (entry,) = audit.entries(app)
    assert (entry.actor, entry.action) == (audit.command_line_user(), action)
    assert target in entry.target
    assert "hunter2" not in str(entry)


def test_a_command_that_only_looks_is_not_recorded(app):
    bury(app, task_id="t1")

    invoke(app, "failed", "show", "t1")

    assert audit.entries(app) == []


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [
        ("control -t 0 rate_limit shop.charge 5/fortnight", 2),
        ("failed purge --all -f", 0),
        ("failed retry --all -f", 0),
    ],
)
@pytest.mark.parametrize("broker_url", ["sqlite"], indirect=True)
def test_a_command_that_is_refused_or_matches_nothing_is_not_recorded(app, command, exit_code):
    invoke(app, *command.split(), exit_code=exit_code)

    assert audit.entries(app) == []
