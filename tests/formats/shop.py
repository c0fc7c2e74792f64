"""The app whose work the samples hold. It keeps everything for a century, so that no sample ages."""

import os
import socket
import time
from pathlib import Path

from potatoq import Potatoq
from potatoq.utils import nodenames

CENTURY = 100 * 365 * 86400
RECORDING = "RECORDING" in os.environ
if RECORDING:
    socket.gethostname = nodenames.gethostname = lambda: "host"
    os.environ["LOGNAME"] = "operator"

app = Potatoq("shop", broker=os.environ["BROKER"])
app.conf.update(
    task_lease_seconds=3,
    task_revoke_retention=CENTURY,
    dead_letter_max_age=CENTURY,
    result_expires=CENTURY,
    beat_schedule={
        "report": {"task": "note", "args": ["report"], "schedule": 1, "options": {"queue": "reports"}}
    },
)
HAS_STORE = not os.environ["BROKER"].startswith("amqp")  # for results and unique keys


@app.task(name="note", store_result=HAS_STORE)
def note(what):
    if what == "urgent":
        Path("priority").write_text(str(note.request.delivery_info["priority"]))
    with open("journal", "a") as journal:
        print(what, file=journal)
    return what


@app.task(name="limited")
def limited(what):
    note(what)


@app.task(name="unique", unique_for=CENTURY if HAS_STORE else None)
def unique(what):
    note(what)


@app.task(name="fails", store_result=HAS_STORE)
def fails(what):
    if RECORDING:
        raise KeyError(what)
    note(what)


@app.task(name="hangs")
def hangs(what):
    note(what)
    while RECORDING:
        time.sleep(60)
