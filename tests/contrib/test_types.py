"""What type checkers see of a user's tasks. Exactly the lines that say so are wrong."""

import re
import sys

import pytest

from tests.support.processes import REPOSITORY

SOURCE = """\
from typing import Any, assert_type

from potatoq import Celery, Potatoq, Task, shared_task
from potatoq.result import AsyncResult

app = Potatoq()

@app.task
def add(x: int, y: int = 0) -> int: return x + y

@Celery().task(bind=True, max_retries=1)
def shout(self: Task, text: str) -> str: return text

@app.task
async def fetch(url: str, options: dict[str, Any]) -> bytes: return b""

@shared_task(name="anything")
def anything(x: int) -> Any: return x

class Logged(Task):
    def apply_async(self, *args: Any, **options: Any) -> Any:
        return super().apply_async(*args, **options)

async def main() -> None:
    assert_type(add(1), int)
    assert_type(anything(1), Any)
    assert_type(add.delay(1, y=2), AsyncResult[int])
    assert_type(add.apply_async((1, 2), countdown=1).get(timeout=1), int)
    assert_type(add.apply((1, 2)).get(), int)
    assert_type(shout.delay("a").get(), str)
    assert_type(await (await add.adelay(1)).aget(), int)
    assert_type(await (await shout.aapply_async(("a",))).aget(timeout=1), str)
    assert_type(await fetch("u", {}), bytes)
    assert_type(fetch.delay("u", {}).get(), bytes)
    assert_type(fetch.apply_async(("u", {})).get(), bytes)
    assert_type(await (await fetch.adelay("u", {})).aget(), bytes)
    assert_type(await (await fetch.aapply_async(("u", {}))).aget(), bytes)
    add.delay("1")  # wrong
    add.delay(1, z=2)  # wrong
    add.delay_on_commit()  # wrong
    shout.delay(shout, "a")  # wrong
    fetch.delay(1, {})  # wrong
    await add.adelay()  # wrong
    add.delay(1).get().upper()  # wrong
"""
COMMANDS = {
    # Silent about the package itself, as for any that is installed.
    "mypy": ["mypy", "--strict", "--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", COMMANDS)
def test_calls_keep_a_tasks_signature_and_results_its_type(checker, processes):
    processes.write("typed.py", SOURCE)
    env = {"MYPYPATH": str(REPOSITORY), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # no look for updates
    report = processes.run(*COMMANDS[checker], "typed.py", env=env, check=False, timeout=170)
    faulted = {int(line) for line in re.findall(r"typed\.py:(\d+)[:\d -]+error", report.stdout)}
    wrong = {number for number, line in enumerate(SOURCE.splitlines(), 1) if line.endswith("# wrong")}
    assert faulted == wrong, report.stdout + report.stderr
