"""Reading the last runs out of the shelf that Celery's beat leaves behind. The file is never changed."""

from __future__ import annotations

import dbm
import io
import pickle
from datetime import datetime, timedelta, tzinfo
from typing import Any

from potatoq.beat import logger


class _Remnant(dict[Any, Any]):
    """Stands for any of Celery's objects, and keeps the arguments that would have built it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        pass


class _LocalZone(tzinfo):
    """Stands for the machine's zone, which Celery uses without `enable_utc`."""

    def utcoffset(self, dt: datetime | None) -> timedelta | None:
        return dt.replace(tzinfo=None).astimezone().utcoffset() if dt else None

    def dst(self, dt: datetime | None) -> None:
        return None

    def tzname(self, dt: datetime | None) -> None:
        return None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "celery":
            return super().find_class(module, name)
        return _LocalZone if name == "LocalTimezone" else _Remnant


def last_runs(path: str) -> dict[str, tuple[datetime, int]]:
    """Return each entry's last run and count of runs. An entry that never ran has its first sighting."""
    if dbm.whichdb(path) is None:
        return {}
    try:
        with dbm.open(path, "r") as shelf:
            entries = _Unpickler(io.BytesIO(shelf[b"entries"])).load()
        return {name: entry.arguments[2:4] for name, entry in entries.items()}
    except Exception as error:  # unpickling can raise anything
        logger.warning(
            "Cannot read Celery's schedule file %r (%s), so entries with no history in the broker start "
            "from now. Stop Celery's beat before this one, or delete the file.",
            path,
            error,
        )
        return {}
