"""The Procrastinate app, with an async task, which saves it a hop to a thread.

Run as `python -m benchmarks.peers.procrastinate_app PROCESSES CONCURRENCY`: its own command starts only one.
"""

import os
import sys

import procrastinate

from benchmarks.peers.journal import URL, record

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL))


@app.task(name="noop")
async def noop(number: int) -> int:
    record()
    return number


def send_group(count: int) -> None:
    with app.open():
        app.schema_manager.apply_schema()
        noop.batch_defer(*({"number": number} for number in range(count)))


if __name__ == "__main__":
    processes, concurrency = map(int, sys.argv[1:])
    for _ in range(processes - 1):
        if not os.fork():
            break
    app.run_worker(concurrency=concurrency)
