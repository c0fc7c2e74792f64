"""The supervisor, its slots, and the life of one task."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq
    from potatoq.worker.options import WorkerOptions


def run_worker(app: "Potatoq", options: "WorkerOptions") -> int:
    from potatoq.worker import main

    return main.run_worker(app, options)
