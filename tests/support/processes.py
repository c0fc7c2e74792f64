"""Real `potatoq`, `celery` and Python processes, which always get cleaned up.

def test_it(processes, redis_url):
    processes.write("proj.py", SOURCE)
    worker = processes.potatoq("-A", "proj", "worker", env={"BROKER": redis_url})
    worker.wait_for_log("ready")
    processes.run("python", "-c", "import proj; proj.add.delay(1, 2)")
"""

import os
import re
import signal
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from tests.support.servers import ProcessGroup
from tests.support.wait import until

REPOSITORY = Path(__file__).parents[2]
Environment = Mapping[str, str]


class Process:
    """A process and its descendants, including those that outlive it."""

    def __init__(self, argv: list[str], directory: Path, log_path: Path, env: Environment) -> None:
        self.name = log_path.stem
        self.log_path = log_path
        self._group = ProcessGroup(argv, log_path, cwd=directory, env=env)
        self.pid = self._group.pid
        self._seen = {psutil.Process(self.pid)}

    @property
    def log(self) -> str:
        """Standard output and standard error so far."""
        return self.log_path.read_text(errors="replace")

    @property
    def returncode(self) -> int | None:
        return self._group.poll()

    def alive(self) -> bool:
        return self.returncode is None

    def wait(self, timeout: float = 60) -> int:
        return self._group.wait(timeout)

    def wait_for_log(self, pattern: str, timeout: float = 60) -> re.Match[str]:
        """Wait for a regular expression, and fail at once if the process exits without logging it."""

        def logged() -> re.Match[str] | None:
            exited = not self.alive()
            match = re.search(pattern, self.log)
            assert match or not exited, f"{self.name} exited with {self.returncode}:\n{self.log}"
            return match

        return until(logged, timeout, f"{pattern!r} in the log of {self.name}")

    def members(self) -> list[psutil.Process]:
        """Return the live processes of the tree, and remember them in case they are orphaned."""
        for process in list(self._seen):
            with suppress(psutil.NoSuchProcess):
                self._seen.update(process.children(recursive=True))
        self._seen = set(filter(_is_live, self._seen))
        return list(self._seen)

    def children(self) -> list[psutil.Process]:
        return [process for process in self.members() if process.pid != self.pid]

    def signal(self, number: int) -> None:
        """Signal the parent alone."""
        self.members()
        self._group.send_signal(number)

    def signal_all(self, number: int) -> None:
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self, timeout: float = 60) -> int:
        """Send SIGTERM and return the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self) -> None:
        """End the whole tree at once, as a power cut would."""
        self.signal_all(signal.SIGSTOP)  # so that no member forks, or reacts to another's death
        self.signal_all(signal.SIGKILL)
        self._group.end()


class Processes:
    """Starts processes in one directory, and kills what is left of them on exit."""

    def __init__(self, directory: Path, env: Environment | None = None) -> None:
        self.directory = directory
        self.started: list[Process] = []
        # CELERY_BROKER_URL and its kin would override the settings under test.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CELERY_", "POTATOQ_"))}
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = inherited | {
            "PATH": search_path,
            "PYTHONPATH": str(REPOSITORY),
            "PYTHONUNBUFFERED": "1",
            "C_FORCE_ROOT": "1",  # or Celery, as root, refuses to accept pickle
            **(env or {}),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.started:
            process.kill()

    def write(self, name: str, source: str) -> Path:
        """Write a file, dedented, into the processes' working directory."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def start(
        self, *argv: str, env: Environment | None = None, name: str = "", cwd: Path | None = None
    ) -> Process:
        """Start a command. `python`, `potatoq` and `celery` are those of this virtual environment."""
        log_path = self.directory / f"{name or f'{Path(argv[0]).name}-{len(self.started)}'}.log"
        process = Process(list(argv), cwd or self.directory, log_path, {**self.env, **(env or {})})
        self.started.append(process)
        return process

    def potatoq(self, *arguments: str, env: Environment | None = None) -> Process:
        return self.start("potatoq", *arguments, env=env)

    def celery(self, *arguments: str, env: Environment | None = None) -> Process:
        return self.start("celery", *arguments, env=env)

    def run(
        self,
        *argv: str,
        env: Environment | None = None,
        check: bool = True,
        input: str = "",
        timeout: float = 120,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end. With `check`, a failure shows what it printed."""
        done = subprocess.run(
            argv,
            cwd=self.directory,
            env={**self.env, **(env or {})},
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not (check and done.returncode), f"Exit status {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def python(self, source: str, env: Environment | None = None) -> str:
        """Run source code in a new interpreter, and return its standard output."""
        return self.run("python", "-c", textwrap.dedent(source), env=env).stdout

    def logs(self, last_characters: int = 8000) -> str:
        return "\n".join(f"--- {p.name} ---\n{p.log[-last_characters:]}" for p in self.started)


def _is_live(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
