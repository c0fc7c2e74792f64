"""Turns samples into the printed table."""

import os
import platform
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from statistics import median

from benchmarks.contestants import PROCESSES, Contestant
from benchmarks.rows import Row, Target

Samples = dict[Contestant, list[float]]
LIBRARIES = (
    "potatoq",
    "celery",
    "kombu",
    "dramatiq",
    "taskiq",
    "taskiq-redis",
    "redis",
    "hiredis",
    "procrastinate",
    "psycopg",
    "huey",
)


def describe_machine() -> str:
    installed = {distribution.name: distribution.version for distribution in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed)
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    return f"{machine}; {PROCESSES} worker processes\n{versions}"


def describe_guarantees(contestants: Iterable[Contestant]) -> Iterator[str]:
    return (f"{contestant.name}: {contestant.guarantee}" for contestant in contestants)


def describe_row(row: Row, samples: Samples) -> Iterator[str]:
    yield f"{row.title}, in {row.unit}"
    for contestant, values in samples.items():
        spread = f"  ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
        yield f"  {contestant.name:<18}{_number(median(values)):>8}{spread}"
    for target in row.targets:
        if samples.keys() >= {row.contestants[0], *target.rivals}:
            yield f"  {_verdict(row, target, samples)}"


def _verdict(row: Row, target: Target, samples: Samples) -> str:
    medians = {contestant: median(values) for contestant, values in samples.items()}
    best = (max if row.more_is_better else min)(target.rivals, key=medians.__getitem__)
    ratio = medians[row.contestants[0]] / medians[best]
    met = ratio >= target.ratio if row.more_is_better else ratio <= target.ratio
    bound = "at least" if row.more_is_better else "at most"
    return f"{ratio:.2f}x {best.name}; target {bound} {target.ratio:g}x: {'met' if met else 'MISSED'}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
