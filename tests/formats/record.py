"""Record what this version stores: `python -m tests.formats.record [BROKER ...]`.

A released version's samples never change.
"""

import json
import sys
import tempfile
from pathlib import Path

from potatoq import __version__
from tests.formats.site import SAMPLES, Site
from tests.formats.stores import store_at
from tests.support.processes import REPOSITORY, Processes
from tests.support.servers import SERVERS

WHILE_A_WORKER_RUNS = """
    from datetime import UTC, datetime
    from potatoq import chord

    app.control.rate_limit("limited", "1/h", reply=True, limit=1, timeout=60)
    limited.delay("within the limit")
    limited.delay("throttled")
    note.apply_async(["delayed"], eta=datetime(2100, 1, 1, tzinfo=UTC), task_id="delayed")
    note.apply_async(["succeeded"], task_id="succeeded")
    fails.apply_async(["failed"], task_id="failed")
    if HAS_STORE:
        chord([note.s("first member"), note.s("second member").set(queue="reports")], note.s()).delay()
    hangs.delay("running")
"""
AFTER_IT_IS_KILLED = """
    note.delay("queued")
    note.apply_async(["urgent"], priority=50)
    note.apply_async(["revoked"], task_id="revoked").revoke()
    if HAS_STORE:
        unique.apply_async(["unique"], task_id="unique")
    invoke(app, "queue", "pause", "paused")
    invoke(app, "schedule", "disable", "report")
"""


def leave_work_in_every_state(site):
    worker = site.start("worker", "-n", "worker@host", "-c", "1", "-l", "INFO")
    worker.wait_for_log("ready")
    site.client(WHILE_A_WORKER_RUNS)
    site.wait_for("running")
    worker.kill()
    beat = site.start("beat", "-l", "INFO")
    beat.wait_for_log("Sent 'report'")
    beat.stop()
    site.client(AFTER_IT_IS_KILLED)


def record(broker):
    with SERVERS[broker]() as server, tempfile.TemporaryDirectory() as directory:
        url = server.fresh_url()
        with Processes(Path(directory), {"RECORDING": "1"}) as processes:
            leave_work_in_every_state(Site(processes, url))
        written = json.dumps(store_at(url, server).dump(), indent=1)
        path = SAMPLES / __version__ / f"{broker}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(written.replace(directory, "/shop").replace(str(REPOSITORY), "/src") + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or SERVERS:
        record(name)
