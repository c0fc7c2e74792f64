"""The app that the control tests run, on Celery's workers and on ours."""

import json
import os
import time
from pathlib import Path

from celery import Celery
from celery.exceptions import WorkerTerminate
from celery.worker.control import Panel, control_command, inspect_command

app = Celery("controlled")
app.conf.update(json.loads(os.environ["SETTINGS"]))


def wait_for_file(name):
    Path(f"{name}.waiting").touch()
    while not Path(name).exists():
        time.sleep(0.02)
    return name


@app.task
def add(x, y):
    return x + y


@app.task(rate_limit="100/s")
def limited():
    return "ran"


@app.task
def hold(name, **_):
    return wait_for_file(name)


@app.task
def hold_in_time(name):
    return wait_for_file(name)


@app.task(bind=True)
def fail(self):
    raise self.retry(exc=KeyError("again"), countdown=0, max_retries=1)


@app.task
def wait_for_another():
    return add.delay(1, 2).get()


@app.task
def process_id():
    return os.getpid()


@inspect_command(args=[("n", int)], signature="<n>")
def double(state, n):
    """Double a number."""
    return {"ok": f"{state.hostname} says {2 * n}"}


@control_command()
def slow(state, name):
    return wait_for_file(name)


@control_command()
def quit_now(state):
    raise WorkerTerminate


@Panel.register
def unserializable(state):
    return object()
