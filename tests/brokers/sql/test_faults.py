"""Real workers through the faults in which the store plays a part. `scripts/faults --broker` has more."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("broker", ["postgres", "sqlite"])
@pytest.mark.parametrize(
    "scenario", ["kill_worker", "frozen_worker", "broker_restart", "eta_kill", "sigterm"]
)
def test_nothing_is_lost(broker, scenario, processes, tmp_path):
    options = ("--broker", broker, "--patience", "4", "--keep-logs", str(tmp_path))
    done = processes.run("python", "-m", "tests.faults", scenario, *options, check=False, timeout=170)
    logs = "".join(f"\n--- {path.name} ---\n{path.read_text()[-3000:]}" for path in tmp_path.rglob("*.log"))
    assert done.stdout.endswith("1 passed, 0 failed\n"), done.stdout + done.stderr + logs
