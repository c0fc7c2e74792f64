"""The benchmark counts real work and judges ratios the right way round. No speed is asserted."""

import json
from dataclasses import replace

import pytest

from benchmarks.contestants import CEILING, CELERY, DRAMATIQ, POTATOQ, TASKIQ
from benchmarks.experiments import QUICK, backlog
from benchmarks.report import describe_row
from benchmarks.rows import ROWS
from benchmarks.trial import BenchmarkError

pytestmark = pytest.mark.slow


def test_a_rate_is_compared_by_its_median_with_the_fastest_rival():
    samples = {POTATOQ: [1, 900, 1000], CELERY: [100], DRAMATIQ: [300], TASKIQ: [750]}
    *_, against_celery, against_others = describe_row(ROWS["drain"], samples)
    assert against_celery == "  9.00x celery; target at least 8x: met"
    assert against_others == "  1.20x taskiq; target at least 1.5x: MISSED"


@pytest.mark.parametrize(("megabytes", "verdict"), [(50, "met"), (70, "MISSED")])
def test_less_memory_is_better(megabytes, verdict):
    *_, line = describe_row(ROWS["memory"], {POTATOQ: [megabytes], CELERY: [100]})
    assert line.endswith(f"target at most 0.6x: {verdict}")


def test_a_worker_that_does_no_work_gets_no_figure():
    with pytest.raises(BenchmarkError, match="stopped at 0 tasks"):
        backlog(replace(CEILING, worker="python -c pass"), replace(QUICK, backlog=100))


def test_the_command_measures_potatoq_beside_celery(processes, tmp_path):
    options = ("--quick", "--only", "potatoq", "--only", "celery", "--json", "figures.json")
    done = processes.run("python", "-m", "benchmarks", "drain", "memory", *options)
    assert done.stdout.count("x celery; target") == 2
    for row in json.loads((tmp_path / "figures.json").read_text())["rows"]:
        assert row["samples"].keys() == {"potatoq", "celery"}
        assert all(value > 0 for (value,) in row["samples"].values())
