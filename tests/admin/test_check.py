import json
import re

import pytest

from potatoq import Potatoq
from potatoq.admin import check
from tests.support.commands import invoke
from tests.support.wait import until


def define(app, *names):
    for name in names:
        app.task(name=name, shared=False)(lambda: None)


def findings(app, *flags, exit_code=1):
    report = json.loads(invoke(app, "check", "--json", *flags, exit_code=exit_code).stdout)
    return {(finding["kind"], finding["subject"]): finding["message"] for finding in report["findings"]}


@pytest.fixture
def offline():
    return Potatoq("shop", broker="memory://", set_as_current=False)


def test_a_sound_app_passes_with_its_tasks_listed(offline):
    define(offline, "mail.send")
    offline.conf.task_routes = [{"mail.*": "mail", re.compile("mail"): "mail"}, lambda *_, **__: None]
    offline.conf.beat_schedule = {"hourly": {"task": "mail.send", "schedule": 3600}}
    output = invoke(offline, "check").output
    assert "  mail.send\n" in output and output.endswith(" 0 problems.\n")


@pytest.mark.filterwarnings("ignore:.*task_serialiser")
def test_names_that_collide_or_point_at_nothing_are_found(offline):
    define(offline, "mail.send", "mail.send")
    offline.conf.update(
        task_create_missing_queues=False,
        task_routes={"mial.*": "celery", "mail.send": {"queue": "nowhere"}},
        beat_schedule={"hourly": {"task": "mail.sned", "schedule": 3600}},
        task_serialiser="json",
    )
    found = findings(offline)
    assert set(found) == {
        ("duplicate_name", "mail.send"),
        ("route", "mial.*"),
        ("route", "mail.send"),
        ("schedule", "hourly"),
        ("setting", "task_serialiser"),
    }
    assert "Did you mean 'mail.send'?" in found["schedule", "hourly"]
    assert "nowhere" in found["route", "mail.send"]


def test_another_apps_tasks_can_be_declared_external(offline):
    offline.conf.task_routes = {"billing.*": "billing"}
    offline.conf.beat_schedule = {"nightly": {"task": "billing.close", "schedule": 5}}
    assert len(findings(offline)) == 2
    assert findings(offline, "--external", "billing.*", exit_code=0) == {}


def test_strict_names_refuses_a_task_without_one(processes):
    source = "from potatoq import Potatoq\napp = Potatoq(strict_names=True)\n@app.task\ndef loose(): ..."
    processes.write("proj.py", source)
    done = processes.run("potatoq", "-A", "proj", "check", "--offline", check=False)
    assert (done.returncode, "Add name='proj.loose'" in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        False,
    )


def test_a_name_that_is_gone_matters_while_its_messages_wait(app, broker_url, monkeypatch):
    with Potatoq("shop", broker=broker_url, set_as_current=False) as earlier:
        define(earlier, "kept", "renamed", "postponed", "drained")
        check.record_deploy(earlier)
    define(app, "kept")
    for name in ("kept", "renamed", "renamed", "of.another.app"):
        app.send_task(name, queue="mail")
    app.send_task("postponed", countdown=3600)

    found = findings(app)
    assert set(found) == {("gone", "renamed"), ("gone", "postponed")}
    assert "'mail' (2)" in found["gone", "renamed"]
    assert app.broker.inspection.depth("mail").ready == 4
    assert findings(app, "--offline", exit_code=0) == {}
    monkeypatch.setattr(check, "MESSAGES_READ", 3)
    assert ("unchecked", "mail") in findings(app)


def test_a_worker_records_its_task_names(processes, redis_url):
    processes.write("proj.py", "import potatoq\napp = potatoq.Potatoq('shop')\n@app.task\ndef old(): ...")
    processes.potatoq("-A", "proj", "-b", redis_url, "worker", "-c", "1")
    with Potatoq("shop", broker=redis_url, set_as_current=False) as later:
        later.send_task("proj.old", countdown=3600)
        assert [finding.subject for finding in until(lambda: list(check.check_waiting(later)))] == [
            "proj.old"
        ]


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ({"shedule": 5}, "'shedule' is not one of an entry's keys"),
        ({"schedule": 5, "queue": "mail"}, "goes inside options"),
        ({"schedule": "* * * * *"}, "crontab.from_string"),
        ({"schedule": 5, "args": [1]}, "takes 0 positional arguments"),
        ({"schedule": 5, "options": {"missed": "some"}}, "skip"),
    ],
)
def test_an_entry_that_beat_could_not_send_is_found(offline, entry, advice):
    define(offline, "mail.send")
    offline.conf.beat_schedule = {"hourly": {"task": "mail.send", **entry}}
    assert advice in findings(offline)["schedule", "hourly"]


def test_a_broker_that_shows_no_message_does_not_pass_for_checked(rabbitmq_url):
    with Potatoq("shop", broker=rabbitmq_url, set_as_current=False) as app:
        define(app, "renamed")
        check.record_deploy(app)
        del app.tasks["renamed"]
        assert findings(app, exit_code=0) == {}
        app.send_task("renamed")
        until(lambda: app.broker.inspection.depth("celery").ready)
        assert "1 waiting message of 'celery' could not be read" in findings(app)["unchecked", "celery"]
        assert findings(app, "--external", "renamed", exit_code=0) == {}
