"""A worker's process is killed at the worst moments of a workflow."""

import pytest

from potatoq import Potatoq, chain, chord
from potatoq.exceptions import WorkerLostError

APP = """
import os, pathlib, signal

from potatoq import Potatoq, Task

app = Potatoq("crashing", broker=os.environ["URL"], task_max_deliveries=2)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class DiesBeforeItsFirstAck(Task):
    def on_success(self, value, task_id, args, kwargs):
        # By now the next steps are in the outbox, and a chord has counted this member.
        if not (marker := pathlib.Path(f"died-{task_id}")).exists():
            marker.touch()
            die()


@app.task(name="increment", base=DiesBeforeItsFirstAck)
def increment(number):
    return number + 1


@app.task(name="total")
def total(numbers):
    with open("bodies", "a") as bodies:
        print(numbers, file=bodies)
    return sum(numbers)


app.task(lambda *_: die(), name="poison")
"""


@pytest.fixture
def step(processes, redis_url):
    processes.write("crashing.py", APP)
    processes.potatoq("-A", "crashing", "worker", "--concurrency", "1", env={"URL": redis_url})
    with Potatoq(broker=redis_url, set_as_current=False) as app:
        yield lambda name, *args: app.signature(name, args)


def test_a_workflow_survives_a_kill_before_each_acknowledgement(step, tmp_path):
    workflow = step("increment", 0) | chord([step("increment"), step("increment")], step("total"))
    assert (workflow | step("increment")).delay().get(timeout=90) == 5
    assert len(list(tmp_path.glob("died-*"))) == 4
    assert (tmp_path / "bodies").read_text() == "[2, 2]\n"


def test_a_step_that_always_kills_its_process_fails_what_follows(step):
    result = chord([chain(step("poison"), step("total"))], step("total")).delay()
    assert "WorkerLostError" in str(result.get(timeout=90, propagate=False))
    assert isinstance(result.parent.results[0].result, WorkerLostError)
