"""The Procrastinate app, with an async task, which saves it a hop to a thread.

Run as `python -m benchmarks.peers.procrastinate_app PROCESSES`: its own command starts only one.
"""

import os
import sys
from functools import cache

import procrastinate

from benchmarks.peers.journal import URL, record

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL))


@app.task(name="noop")
async def noop(number: int) -> int:
    record()
    return number


@cache
def prepare() -> None:
    app.open()
    app.schema_manager.apply_schema()


def send(count: int) -> None:
    prepare()
    for number in range(count):
        noop.defer(number=number)


if __name__ == "__main__":
    for _ in range(int(sys.argv[1]) - 1):
        if not os.fork():
            break
    app.run_worker()
