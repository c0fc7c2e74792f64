"""One contestant on a server of its own, with a journal that counts its finished tasks."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.contestants import Contestant
from tests.support.processes import Process, Processes
from tests.support.servers import SERVERS, SqliteServer

STALL_SECONDS = 60


class BenchmarkError(Exception):
    """A contestant did not do the work, so it gets no figure."""


class Reading(NamedTuple):
    finished: int
    time: float
    server_cpu: float


@dataclass
class Trial:
    contestant: Contestant
    processes: Processes
    journal: Path
    server: psutil.Process | None

    def produce(self, action: str, count: int, seconds: float) -> Any:
        """Run an action of benchmarks.producer, and return its figures."""
        producer = ("python", "-m", "benchmarks.producer", self.contestant.app)
        argv = [*self.contestant.launcher.split(), *producer, action, str(count), str(seconds)]
        return json.loads(self.run(*argv))

    def run(self, *argv: str) -> str:
        done = self.processes.run(*argv, check=False, timeout=600)
        if done.returncode:
            raise BenchmarkError(f"{self.contestant.name}'s producer failed:\n{done.stderr}")
        return done.stdout

    def start_worker(self) -> Process:
        return self.processes.start(*self.contestant.worker.split())

    def finished(self) -> int:
        return self.journal.stat().st_size

    def wait_for(self, count: int, worker: Process, seconds: float = STALL_SECONDS) -> Reading:
        """Read the counters once `count` tasks have finished, or after `seconds` if any have."""
        before, deadline = self.finished(), time.perf_counter() + seconds
        while self.finished() < count and worker.alive() and time.perf_counter() < deadline:
            time.sleep(0.003)
        finished, now = self.finished(), time.perf_counter()
        if not worker.alive() or before == finished < count:
            raise BenchmarkError(f"{self.contestant.name} stopped at {finished} tasks:\n{worker.log}")
        return Reading(finished, now, sum(self.server.cpu_times()[:2]) if self.server else 0)


@contextmanager
def open_trial(contestant: Contestant, results: bool = False) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory() as directory, SERVERS[contestant.server]() as server:
        journal = Path(directory, "journal")
        journal.touch()
        env = {"BENCH_URL": server.fresh_url(), "BENCH_JOURNAL": str(journal), "BENCH_RESULTS": "1" * results}
        with Processes(journal.parent, env | contestant.env) as processes:
            pid = None if isinstance(server, SqliteServer) else server.process.pid
            yield Trial(contestant, processes, journal, psutil.Process(pid) if pid else None)
