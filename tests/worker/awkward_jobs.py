"""Tasks, hooks and a backend that do the inconvenient things that real apps do."""

import threading
import time

from celery import Task, signals
from celery.backends.redis import RedisBackend
from celery.exceptions import Retry
from jobs import DIRECTORY, Hooked, app, note, wait_for_gate


@app.task
def doze_beside_threads(key):
    """Block in one system call, while threads such as those of an error reporter wait too."""
    for _ in range(8):
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    note("start", key)
    time.sleep(600)


@app.task(base=Hooked)
def resist(key, how):
    try:
        return wait_for_gate(key)
    except BaseException as error:
        if how == "fail in clean-up":
            raise ValueError("the rollback failed") from error
        return "half done"


class SwallowsInHook(Task):
    def on_success(self, value, task_id, args, kwargs):
        try:
            wait_for_gate(args[0])
        except BaseException:
            note("not committed", args[0])


@app.task(base=SwallowsInHook)
def resist_in_hook(key, how):
    return "b" if (DIRECTORY / f"open-{key}").exists() else "uncommitted"


@app.task(bind=True)
def retry_with(self, key, what):
    note("start", key)
    options = {
        "a taken queue name": {"queue": "taken"},
        "an unencodable header": {"headers": {"x": object()}},
    }
    raise self.retry(countdown=0, **options[what])


class UnprintableRetry(Retry):
    def __str__(self):
        return self.message_that_was_never_set


@app.task(throws=KeyError)
def fail_as_expected(key):
    note("start", key)
    raise KeyError(key)


@app.task(bind=True, max_retries=1)
def retry_unprintably(self, key):
    note("start", key)
    if not self.request.retries:
        self.retry(countdown=0, throw=False)
        raise UnprintableRetry


class HangsInHook(Task):
    def on_success(self, value, task_id, args, kwargs):
        note("hook", args[0])
        time.sleep(600)


@app.task(base=HangsInHook)
def hang_in_hook(key):
    return wait_for_gate(key)


@app.task
def hang_on_exit():
    signals.worker_process_shutdown.connect(lambda **_: time.sleep(600), weak=False)


class FussyBackend(RedisBackend):
    """Raises its driver's own error, as a backend from another package does."""

    def write(self, records, attempt=None):
        if any(b"too large" in record.payload for record in records):
            raise OverflowError("The value does not fit its column.")
        super().write(records, attempt)
