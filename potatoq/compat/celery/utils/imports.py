"""Celery's helpers for naming and importing objects."""

from typing import Any

from kombu.utils.imports import symbol_by_name

from potatoq.utils.imports import cwd_in_path, import_from_cwd, instantiate

__all__ = ["cwd_in_path", "import_from_cwd", "instantiate", "qualname", "symbol_by_name"]


def qualname(obj: Any) -> str:
    """Return the dotted name of a class or function, or that of an instance's class."""
    named = obj if hasattr(obj, "__name__") else type(obj)
    name: str = getattr(named, "__qualname__", named.__name__)
    return name if "." in name else f"{named.__module__}.{name}"
