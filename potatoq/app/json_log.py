"""`--log-format json`: one object on each line."""

import json
import logging
from datetime import UTC, datetime

from potatoq.app.log import NO_TASK, add_task_context
from potatoq.protocol.failures import safe_repr
from potatoq.utils.printable import mask_passwords

# What a record has without `extra=`. `data` repeats the message's own values.
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime", "data", "task_id", "task_name"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        add_task_context(record)
        given = vars(record)
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": mask_passwords(record.getMessage()),
        }
        if given["task_id"] != NO_TASK:
            entry.update(task_id=str(given["task_id"]), task_name=str(given["task_name"]))
        if record.exc_info:
            entry["exception"] = mask_passwords(self.formatException(record.exc_info))
        if record.stack_info:
            entry["stack"] = record.stack_info
        if extra := {str(name): _plain(value) for name, value in given.items() if name not in _BUILT_IN}:
            entry["extra"] = extra
        return json.dumps(entry)  # as ASCII, so that nothing in it can act on a terminal


def _plain(value: object) -> object:
    """Return what strict JSON can hold, and the repr of anything else."""
    try:
        return json.loads(json.dumps(value, default=safe_repr, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return safe_repr(value)


def log_as_json() -> None:
    """Change every handler that writes to a stream or a file, the app's own included."""
    loggers = [each for each in logging.root.manager.loggerDict.values() if isinstance(each, logging.Logger)]
    for handler in (handler for logger in (logging.root, *loggers) for handler in logger.handlers):
        if isinstance(handler, logging.StreamHandler):
            handler.setFormatter(JsonFormatter())
