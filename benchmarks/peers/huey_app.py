"""The Huey app, on SQLite."""

import os

from huey import SqliteHuey

from benchmarks.peers.journal import URL, record

huey = SqliteHuey(
    filename=URL.removeprefix("sqlite:///"), fsync=bool(os.environ["BENCH_FSYNC"]), results=False
)


@huey.task()
def noop(number: int) -> int:
    record()
    return number


def send_group(count: int) -> None:
    huey.storage.conn.execute("PRAGMA synchronous = OFF")  # for filling alone, which is not timed
    for number in range(count):
        noop(number)
