"""The parts of `celery.worker` that apps import."""

from pkgutil import resolve_name
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "WorkController":
        raise AttributeError(name)
    return resolve_name("potatoq.compat.blueprint:WorkController")
