"""Loggers for tasks. They keep Celery's names, which existing logging configurations mention."""

from __future__ import annotations

import io
import logging
import sys
import threading
import traceback
from typing import IO, Any

from potatoq.utils.printable import inert

LOG_LEVELS = logging.getLevelNamesMapping()

base_logger = logging.getLogger("celery")
task_logger = logging.getLogger("celery.task")
worker_logger = logging.getLogger("celery.worker")


def get_logger(name: str) -> logging.Logger:
    return logging.getLogger(name)


def get_task_logger(name: str) -> logging.Logger:
    """Return a logger that hangs below `celery.task`, whose lines name the running task."""
    if name in (base_logger.name, task_logger.name):
        raise RuntimeError(f"The logger name {name!r} is reserved. Pass your module's __name__.")
    logger = logging.getLogger(name)
    ancestor: logging.Logger | None = logger
    while ancestor not in (None, task_logger):
        ancestor = ancestor and ancestor.parent
    if ancestor is None and logger is not logging.root:
        logger.parent = task_logger
    return logger


def mlevel(level: int | str | None) -> int | None:
    """Return the number of a log level that may be given by name."""
    if not isinstance(level, str):
        return level
    if level.upper() not in LOG_LEVELS:
        raise ValueError(f"{level!r} is not a log level. Use DEBUG, INFO, WARNING, ERROR or CRITICAL.")
    return LOG_LEVELS[level.upper()]


class ColorFormatter(logging.Formatter):
    """Colours a line by its level."""

    _ANSI_COLORS = {"DEBUG": 34, "WARNING": 33, "ERROR": 31, "CRITICAL": 35}  # noqa: RUF012

    def __init__(
        self, fmt: str | None = None, use_color: bool = True, datefmt: str | None = None, **options: Any
    ) -> None:
        super().__init__(fmt, datefmt, **options)
        self.use_color = use_color

    def formatException(self, ei: Any) -> str:
        """Indent the further lines of an exception's text, so that none can pass for a log line."""
        parts = (part.removesuffix("\n") for part in traceback.format_exception(*ei))
        shown = (part if part[:1].isspace() else part.replace("\n", "\n    ") for part in parts)
        return inert("\n".join(shown), keep="\n\t")

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        color = self.use_color and self._ANSI_COLORS.get(record.levelname)
        return f"\x1b[1;{color}m{line}\x1b[0m" if color else line


class LoggingProxy(io.TextIOBase):
    """A text file that logs what is written to it."""

    mode = "w"
    name = None
    encoding = "utf-8"
    _thread = threading.local()

    def __init__(self, logger: logging.Logger, loglevel: int | str | None = None) -> None:
        self.logger = logger
        self.loglevel = mlevel(loglevel) or logger.level or logging.ERROR

    def write(self, data: str | bytes) -> int:
        text = data.decode(errors="replace") if isinstance(data, bytes) else data
        if getattr(self._thread, "logging", False):
            # A handler prints, or reports its own failure. Logging that would never end.
            return real_stderr().write(text)
        if line := text.rstrip("\n"):
            self._thread.logging = True
            try:
                self.logger.log(self.loglevel, line)
            finally:
                self._thread.logging = False
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """Give `subprocess` and `faulthandler`, which need a descriptor, that of standard error."""
        return real_stderr().fileno()


def real_stderr() -> IO[str]:
    """Return standard error as it was before any redirection."""
    return sys.__stderr__ or sys.stderr
