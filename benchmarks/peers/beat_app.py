"""A Celery app with many hourly entries, which fall due evenly over BENCH_SPREAD seconds from BENCH_DUE."""

import os
from datetime import UTC, datetime

from benchmarks.peers.celery_app import app

COUNT, DUE, SPREAD = (float(os.environ[f"BENCH_{name}"]) for name in ("ENTRIES", "DUE", "SPREAD"))
HOUR = 3600

app.conf.beat_schedule = {
    f"entry-{number}": {
        "task": "benchmarks.peers.celery_app.noop",
        "args": [number],
        "schedule": HOUR,
        "last_run_at": datetime.fromtimestamp(DUE + SPREAD * number / COUNT - HOUR, UTC),
    }
    for number in range(int(COUNT))
}
