"""The fault scenarios, each in a process of its own because its client is real Celery."""

import pytest

pytestmark = pytest.mark.slow

# Those left out judge by rates and finishing order, which a busy machine disturbs.
SCENARIOS = [
    "control",
    "kill_worker",
    "kill_child",
    "long_task",
    "frozen_worker",
    "eta_memory",
    "eta_kill",
    "revoke_restart",
    "sigterm",
    "orphan",
    "broker_restart",
    "head_of_line",
    "bad_messages",
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_potatoq_survives(scenario, processes, tmp_path):
    options = ("--patience", "4", "--keep-logs", str(tmp_path))
    done = processes.run("python", "-m", "tests.faults", scenario, *options, check=False, timeout=170)
    logs = "".join(f"\n--- {path.name} ---\n{path.read_text()[-3000:]}" for path in tmp_path.rglob("*.log"))
    assert done.stdout.endswith("1 passed, 0 failed\n"), done.stdout + done.stderr + logs


def test_a_worker_that_a_bad_message_stops_is_given_a_fail(processes):
    done = processes.run("python", "-m", "tests.faults", "bad_messages", "--worker", "celery", check=False)
    assert done.returncode == 1
    assert "FAIL  stopped by" in done.stdout
