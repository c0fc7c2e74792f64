import json

from potatoq.admin import audit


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
