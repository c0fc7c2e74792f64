"""The commands that a worker answers. Apps add theirs with `control_command` and `inspect_command`."""

from potatoq.worker.control import changes, questions
from potatoq.worker.control.panel import Panel, control_command, inspect_command, nok, ok

__all__ = ["Panel", "changes", "control_command", "inspect_command", "nok", "ok", "questions"]
