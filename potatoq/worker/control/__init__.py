"""The commands that a worker answers. Apps add theirs with `control_command` and `inspect_command`."""

from potatoq.worker.control import changes, questions
from potatoq.worker.control.changes import add_consumer, cancel_consumer
from potatoq.worker.control.panel import Panel, control_command, inspect_command, nok, ok

__all__ = [
    "Panel",
    "add_consumer",
    "cancel_consumer",
    "changes",
    "control_command",
    "inspect_command",
    "nok",
    "ok",
    "questions",
]
