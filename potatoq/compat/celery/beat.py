"""`celery.beat`."""

from typing import Any, NoReturn

from potatoq.beat import logger
from potatoq.beat.entry import BeatLazyFunc, ScheduleEntry
from potatoq.beat.entry import evaluate_args as _evaluate_entry_args
from potatoq.beat.entry import evaluate_kwargs as _evaluate_entry_kwargs
from potatoq.beat.persistent import PersistentScheduler
from potatoq.beat.scheduler import Scheduler, SchedulingError
from potatoq.beat.service import Service
from potatoq.beat.timetable import DEFAULT_MAX_INTERVAL, event_t

__all__ = [
    "DEFAULT_MAX_INTERVAL",
    "BeatLazyFunc",
    "PersistentScheduler",
    "ScheduleEntry",
    "Scheduler",
    "SchedulingError",
    "Service",
    "_evaluate_entry_args",
    "_evaluate_entry_kwargs",
    "event_t",
    "logger",
    "reraise",
]

debug, info, warning, error = logger.debug, logger.info, logger.warning, logger.error


def reraise(tp: object, value: BaseException, tb: Any = None) -> NoReturn:
    raise value.with_traceback(tb)
