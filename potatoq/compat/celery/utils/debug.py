"""Celery's helpers for watching a process's memory. As there, they need psutil."""

import gc
import math
from importlib import import_module
from typing import IO

_samples: list[str] = []


def mem_rss() -> str:
    """Return the resident memory, as in "41.5MB"."""
    return f"{import_module('psutil').Process().memory_info().rss / 2**20:.5g}MB"


def sample_mem() -> str:
    """Note the resident memory for `memdump`, and return it."""
    _samples.append(mem_rss())
    return _samples[-1]


def memdump(samples: int = 10, file: IO[str] | None = None) -> None:
    """Print up to this many of the samples so far, and the memory after a collection."""
    step = max(1, math.ceil(len(_samples) / samples))
    for sample in _samples[::step]:
        print(f"resident memory, sampled: {sample}", file=file)
    _samples.clear()
    gc.collect()
    print(f"resident memory, now: {mem_rss()}", file=file)
