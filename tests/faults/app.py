"""The Celery app under test. It imports only celery, and writes what it does to a journal."""

import json
import os
import signal
import time
from pathlib import Path

from celery import Celery

WORKER = os.environ["FAULTS_WORKER"]
ROOT = Path(os.environ["FAULTS_ROOT"])
STEP = 0.05

app = Celery("faults")
app.conf.update(json.loads(os.environ["FAULTS_CONFIG"]))


def record(kind: str, key: str) -> None:
    line = json.dumps([kind, key, WORKER, os.getpid(), time.time()]) + "\n"
    with (ROOT / "journal.jsonl").open("ab", buffering=0) as journal:
        journal.write(line.encode())


def run(key: str, seconds: float | None) -> None:
    """Work for `seconds`, or if that is None, until the scenario opens this worker's gate."""
    record("start", key)
    while seconds is None and not (ROOT / f"{WORKER}.gate").exists():
        time.sleep(STEP)
    # Steps are counted, not timed, so that time spent frozen is not work.
    for _ in range(round((seconds or 0) / STEP)):
        time.sleep(STEP)
    record("finish", key)


@app.task(name="work")
def work(key: str, seconds: float | None) -> str:
    run(key, seconds)
    return WORKER


@app.task(name="limited", rate_limit="10/s")
def limited(key: str, seconds: float) -> None:
    run(key, seconds)


@app.task(name="crash")
def crash(key: str, seconds: float) -> None:
    run(key, seconds)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="part")
def part(key: str, slow_worker: str) -> str:
    run(key, 1.5 if slow_worker == WORKER else 0.1)
    return key


@app.task(name="collect")
def collect(results: list[str], key: str) -> list[str]:
    run(key, 0)
    return results
