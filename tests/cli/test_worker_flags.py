"""What each flag tells the worker. tests/cli/test_service.py starts real ones."""

import logging

import pytest

from potatoq import Potatoq
from potatoq.cli import worker
from potatoq.utils.nodenames import gethostname
from tests.support.commands import invoke


@pytest.fixture
def app():
    return Potatoq(broker="memory://", set_as_current=False)


@pytest.fixture
def started(monkeypatch):
    started = []
    monkeypatch.setattr(worker, "run_worker", lambda app, options: started.append(options) or 0)
    return started


@pytest.fixture
def options_for(app, started):
    def options_for(flags, **env):
        invoke(app, "worker", *flags.split(), env=env)
        return started.pop()

    return options_for


def test_without_flags_the_apps_settings_stand(options_for):
    options = options_for("")
    assert (options.settings, options.loglevel, options.hostname) == ({}, None, f"celery@{gethostname()}")


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (
            "-c 4 -P prefork -E",
            {"worker_concurrency": 4, "worker_pool": "prefork", "worker_send_task_events": True},
        ),
        ("-c 0", {}),
        (
            "--time-limit none --shutdown-timeout None",
            {"task_time_limit": None, "worker_shutdown_timeout": None},
        ),
        (
            "--soft-time-limit 1.5 --shutdown-timeout 0",
            {"task_soft_time_limit": 1.5, "worker_shutdown_timeout": 0},
        ),
        ("--max-tasks-per-child 7", {"worker_max_tasks_per_child": 7}),
        ("--max-memory-per-child 512MB", {"worker_max_memory_per_child": "512MB"}),
        (
            "--ack-batch 8 --rate-limit-scope worker",
            {"worker_ack_batch": 8, "task_rate_limit_scope": "worker"},
        ),
        ("--prefetch-multiplier 0", {"worker_prefetch_multiplier": 0}),
        ("-- direct=true task.max_deliveries=2", {"worker_direct": True, "task_max_deliveries": 2}),
    ],
)
def test_flags_become_settings(options_for, flags, settings):
    assert options_for(flags).settings == settings


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("-Q high=4,default=8,rest,", "queues", {"high": 4, "default": 8, "rest": None}),
        ("-X a,b", "exclude_queues", ["a", "b"]),
        ("-I a.tasks", "include", ["a.tasks"]),
        ("--autoscale 10,3", "autoscale", (3, 10)),
        ("--autoscale 3,10", "autoscale", (3, 10)),
        ("--autoscale 5", "autoscale", (0, 5)),
        ("-l info", "loglevel", logging.INFO),
        ("-n w1@%h", "hostname", f"w1@{gethostname()}"),
        ("-n box", "hostname", "celery@box"),
        ("--logfile= --pidfile=", "logfile", None),
        ("--without-heartbeat", "heartbeat_interval", None),
        ("--discard", "purge", True),
    ],
)
def test_flags_become_options(options_for, flags, field, value):
    assert getattr(options_for(flags), field) == value


def test_at_most_once_adds_to_the_apps_own_globs(app, options_for):
    app.conf.task_at_most_once = ["pay.*"]
    settings = options_for("--at-most-once mail.*,sms.* --at-most-once fax").settings
    assert settings == {"task_at_most_once": ["pay.*", "mail.*", "sms.*", "fax"]}


def test_the_environment_gives_flags_and_the_command_line_wins(options_for):
    env = {
        "CELERY_WORKER_MAX_TASKS_PER_CHILD": "9",
        "CELERY_WORKER_CONCURRENCY": "2",
        "CELERY_VERSION": "5.3.6",
    }
    assert options_for("-c 3", **env).settings == {"worker_max_tasks_per_child": 9, "worker_concurrency": 3}


def test_flags_without_effect_are_reported(app, started):
    notes = invoke(app, "worker", "-O", "fair", "--without-gossip", "--without-mingle").stderr.splitlines()
    assert [note.split(" has no effect")[0] for note in notes] == [
        "--optimization",
        "--without-gossip",
        "--without-mingle",
    ]
    assert started


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-Q high=0", "high=4,default=8"),
        ("-Q high=many", "'high=many' is not"),
        ("-Q a=1,a=2", "each named once"),
        ("-Q =3", "high=4,default=8"),
        ("-c -1", "such as 4"),
        ("--time-limit nan", "or none"),
        ("--autoscale 1,2,3", "such as 10,2"),
        ("-l loud", "WARNING"),
        ("-n w@%z", "%h"),
        ("--logfile %z.log", "%I"),
        ("--uid nobody-at-all", "not a user"),
        ("--umask 089", "such as 022"),
        ("--concurency 2", "--concurrency"),
        ("-A proj", "potatoq -A ... worker"),
        ("-- task_max_deliveries=0", "a whole number from 1"),
        ("redis://:hunter2@host", "neither a flag nor a setting"),
    ],
)
def test_a_wrong_flag_gets_an_example_and_starts_nothing(app, started, flags, advice):
    output = invoke(app, "worker", *flags.split(), exit_code=2).output
    assert advice in output
    assert "hunter2" not in output
    assert not started


def test_worker_main_returns_the_workers_exit_code(app, monkeypatch):
    monkeypatch.setattr(worker, "run_worker", lambda given, options: 3 if given is app else 1)
    assert app.start(["worker"]) == 3
