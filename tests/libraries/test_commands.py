"""An app's own flags, Celery's Click group, and `multi`."""

import os
import re
import shlex
import signal
from contextlib import suppress

import pytest

from tests.support.commands import run


def test_preload_options_reach_their_signal_before_any_command_runs(project):
    project.define("""
        import click
        from celery.signals import user_preload_options
        app.user_options["preload"].add(click.Option(["-Z", "--template"], default="plain"))

        @user_preload_options.connect
        def configure(app, options, **_):
            app.conf.task_default_queue = options["template"]
    """)
    assert "task_default_queue: 'fancy'" in project.command("report", "-Z", "fancy").stdout
    assert "task_default_queue: 'plain'" in project.command("report").stdout
    assert re.search("Did you mean '?--template", project.command("report", "--templat", "x").stderr)


def test_an_apps_own_command_line_changes_and_runs_celerys_group(project):
    project.define("""
        @app.task(name="work")
        def work():
            note("ran")
    """)
    project.processes.write(
        "manage.py",
        """
        import click, proj
        from celery.bin.celery import celery

        del celery.commands["shell"], celery.commands["upgrade"]

        @celery.command()
        @click.pass_context
        def send(ctx):
            ctx.obj.app.send_task("work")

        celery()
        """,
    )
    manage = ["potatoq", "run", "--", "python", "manage.py"]
    project.processes.run(*manage, "send")
    assert "No such command 'shell'" in project.processes.run(*manage, "shell", check=False).stderr
    worker = project.processes.start(*manage, "worker", "-c", "1")
    project.wait("ran")
    assert worker.stop() == 0


def test_a_command_that_only_celery_has_says_what_to_use():
    done = run("logtool", "errors", "--x")
    assert done.exit_code == 2
    assert "Potatoq has no command logtool. Use `potatoq failed`" in done.stderr


def show(line):
    done = run(*shlex.split(line))
    assert done.exit_code == 0, done.output
    return [" ".join(shlex.split(command)[3:]) for command in done.stdout.splitlines()]


def test_multi_gives_each_worker_its_own_flags():
    files = "--pidfile=%n.pid --logfile=%n%I.log"
    commands = show(
        f"multi show 3 -A proj -n h -c2 -E -Q:1-2 a,b -c:3 8 --time-limit:celery1=5 {files} -- x=1"
    )
    start, rest = "--app proj worker --detach", "--task-events --pidfile %n.pid --logfile %n%I.log"
    assert commands == [
        f"{start} --concurrency 2 {rest} --queues a,b --time-limit 5 --hostname celery1@h -- x=1",
        f"{start} --concurrency 2 {rest} --queues a,b --hostname celery2@h -- x=1",
        f"{start} --concurrency 8 {rest} --hostname celery3@h -- x=1",
    ]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-c 2", "Name the workers"),
        ("a b -c:3 1", "No worker is '3'"),
        ("a -c", "-c needs a value"),
        ("a --pidfile=%z.pid", "unknown code %z"),
        ("99999999999", "The most is 1000"),
    ],
)
def test_multi_refuses_a_line_that_makes_no_sense(words, complaint):
    done = run("multi", "start", *words.split())
    assert done.exit_code == 2
    assert complaint in done.stderr


def test_multi_serves_a_systemd_unit(project):
    project.define("""
        @app.task(bind=True)
        def work(self):
            return self.request.hostname
    """)
    run = project.directory / "run"

    def multi(action, *words):
        return project.command("multi", action, *words, "--pidfile=run/%n.pid", "--logfile=log/%n%I.log")

    def pids():
        return {path.stem: int(path.read_text()) for path in run.glob("*.pid")}

    try:
        assert multi("start", "a@h", "b@h", "-c", "1", "-Q:b@h", "other").returncode == 0
        assert project.client("print(work.apply_async(queue='other').get(60))") == "b@h"
        before = pids()
        again = multi("start", "a@h")
        assert again.returncode == 1
        assert f"Process {before['a']} is running" in again.stderr
        assert multi("restart", "a@h", "-c", "1").returncode == 0
        assert pids()["a"] != before["a"]
        assert pids()["b"] == before["b"]
        assert multi("stopwait", "a@h", "b@h", "c@h").stdout.splitlines()[-1] == "c@h: not running"
        assert pids() == {}
        assert "SIGTERM" in (project.directory / "log/b.log").read_text()
    finally:
        for pid in pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
