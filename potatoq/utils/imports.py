"""Finding the modules and objects that settings and flags name."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from potatoq.exceptions import ImproperlyConfigured


@contextmanager
def cwd_in_path() -> Iterator[None]:
    """Let imports see the working directory, which an installed command's path leaves out."""
    directory = os.getcwd()
    if directory in sys.path:
        yield
        return
    sys.path.insert(0, directory)
    try:
        yield
    finally:
        if directory in sys.path:
            sys.path.remove(directory)


def import_from_cwd(module: str) -> ModuleType:
    with cwd_in_path():
        return import_module(module)


def symbol_by_name(name: Any) -> Any:
    """Return what "package.module:name" or "package.module.name" names. Other values pass through."""
    if not isinstance(name, str):
        return name
    if ":" in name or "." not in name:
        return resolve_name(name)
    # resolve_name would swallow an ImportError from inside the module, and report a missing attribute.
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


def named_in(setting: str, name: Any) -> Any:
    """As `symbol_by_name`, for the value of a setting."""
    try:
        return symbol_by_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ImproperlyConfigured(
            f"Cannot load {name!r}, which {setting} names: {error}. Check its dotted path."
        ) from error


def instantiate(name: Any, /, *args: Any, **kwargs: Any) -> Any:
    return symbol_by_name(name)(*args, **kwargs)


def import_if_present(module: str) -> ModuleType | None:
    """Return None if there is no such module. A failed import inside the module is still an error."""
    try:
        return import_from_cwd(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return None
