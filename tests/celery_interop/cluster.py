"""Producers and workers of either make, each in its own process."""

import base64
import json
import pickle
import subprocess
from contextlib import ExitStack
from typing import Any, Self

from tests.support.processes import Process, Processes
from tests.support.servers import ProcessGroup

LAUNCHERS = {"celery": [], "potatoq": ["potatoq", "run", "--"]}


class Producer:
    """Evaluates expressions in a process that has imported the app. Names set with `:=` persist."""

    def __init__(self, process: ProcessGroup) -> None:
        assert process.stdin and process.stdout
        self._requests, self._replies = process.stdin, process.stdout

    def __call__(self, expression: str, **values: object) -> Any:
        self._requests.write(base64.b64encode(pickle.dumps((expression, values))) + b"\n")
        self._requests.flush()
        line = self._replies.readline()
        assert line, "The producer exited."
        succeeded, value = pickle.loads(base64.b64decode(line))
        assert succeeded, f"{expression} raised {value}"
        return value


class Cluster(ExitStack):
    """Everything that it starts shares one broker, one backend and the same settings."""

    def __init__(self, processes: Processes, **settings: object) -> None:
        super().__init__()
        self.processes, self.settings = processes, settings

    def __enter__(self) -> Self:
        self.enter_context(self.processes)
        return self

    def env(self, **settings: object) -> dict[str, str]:
        return {"INTEROP_SETTINGS": json.dumps(self.settings | settings)}

    def worker(self, make: str, *flags: str, env: dict[str, str] | None = None) -> Process:
        """Start a worker named `make@interop`."""
        quick_start = ["--without-mingle"] if make == "celery" else []
        argv = [make, "-A", "tests.celery_interop.app", "worker", "-c", "1", "-n", f"{make}@interop"]
        return self.processes.start(*argv, *quick_start, *flags, env=self.env() | (env or {}))

    def producer(self, make: str, **settings: object) -> Producer:
        process = ProcessGroup(
            [*LAUNCHERS[make], "python", "-m", "tests.celery_interop.remote"],
            self.processes.directory / "producers.log",
            env=self.processes.env | self.env(**settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.enter_context(process)
        self.callback(process.end)
        producer = Producer(process)
        assert f"/{make}/app/" in producer("app.send_task.__code__.co_filename")
        return producer

    def logs(self) -> str:
        return "".join(
            f"\n--- {p.name} ---\n{p.read_text()[-6000:]}" for p in self.processes.directory.glob("*.log")
        )
