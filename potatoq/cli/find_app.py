"""From the value of -A to an app, in the ways that Celery allows."""

from __future__ import annotations

import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq


class AppNotLoaded(click.ClickException):
    exit_code = 2


def make_working_directory_importable() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def find_app(name: str) -> Potatoq:
    """Return the app for `package`, `package.module`, `module.attribute` or `module:attribute`."""
    make_working_directory_importable()
    found = _resolve(name)
    _require_django_settings()  # only now, since the app's module usually sets the variable
    if isinstance(found, ModuleType):
        app = _search(found)
        if app is None:
            raise AppNotLoaded(
                f"The module {found.__name__!r} has no app in it. Name the module that calls "
                "Celery(...) or Potatoq(...), as in -A proj.celery or -A proj.celery:app."
            )
        return app
    if (app := _as_app(found)) is None:
        raise AppNotLoaded(
            f"{name} is a {type(found).__name__}, not an app. Name a variable that holds the result of "
            "Celery(...) or Potatoq(...)."
        )
    return app


def _require_django_settings() -> None:
    module = os.environ.get("DJANGO_SETTINGS_MODULE")
    if not module or module in sys.modules or not find_spec("django"):
        return
    with suppress(ModuleNotFoundError):  # of a parent package
        if find_spec(module):
            return
    raise AppNotLoaded(
        f"DJANGO_SETTINGS_MODULE is {module!r}, and there is no such module in {os.getcwd()} or on "
        "Python's path. Set it to the dotted path of your settings, such as proj.settings."
    )


def _resolve(name: str) -> Any:
    module_name, colon, attribute = name.partition(":")
    if "/" in name or not all(module_name.split(".")):
        raise _not_found(name)
    if colon:
        module = _import(module_name, name)
        try:
            return attrgetter(attribute)(module)
        except AttributeError:
            problem = f"The module {module_name!r} has no attribute {attribute!r}."
            raise AppNotLoaded(f"{problem} Correct it, or try -A {module_name}.") from None
    parent, _, last = name.rpartition(".")
    if parent and (found := getattr(_import(parent, name), last, None)) is not None:
        return found
    return _import(name, name)


def _search(module: ModuleType) -> Potatoq | None:
    # A Flask project's `app` is the web application, so each candidate must really be ours.
    for usual_name in ("app", "celery"):
        if app := _as_app(getattr(module, usual_name, None)):
            return app
    submodule = f"{module.__name__}.celery"
    if (
        hasattr(module, "__path__")
        and find_spec(submodule)
        and (app := _search(_import(submodule, submodule)))
    ):
        return app
    from potatoq.app.base import Potatoq

    # By `type`, since `isinstance` would wake lazy objects such as Flask's `request`.
    return next((value for value in vars(module).values() if issubclass(type(value), Potatoq)), None)


def _as_app(candidate: object) -> Potatoq | None:
    from potatoq.app.base import Potatoq

    return candidate if isinstance(candidate, Potatoq) else None


def _import(module: str, given: str) -> ModuleType:
    try:
        return import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise _not_found(given) from None
        raise import_failure(f"the app {given!r}", error) from error


def _not_found(name: str) -> AppNotLoaded:
    as_module = name.removesuffix(".py").strip("./").replace("/", ".")
    if as_module and as_module != name:
        return AppNotLoaded(f"-A takes a module's name, not a path. Try -A {as_module}.")
    return AppNotLoaded(
        f"Cannot find {name!r} in {os.getcwd()} or on Python's path. Check the spelling of -A, "
        "and run from your project's directory or name it with --workdir."
    )


def import_failure(subject: str, error: Exception) -> AppNotLoaded:
    """Describe an error in the user's own code, with the part of the traceback that is theirs."""
    from potatoq.exceptions import AlreadyRegistered, ImproperlyConfigured

    if isinstance(error, AlreadyRegistered | ImproperlyConfigured):
        return AppNotLoaded(str(error))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not _is_plumbing(frame.filename)]
    return AppNotLoaded(f"Importing {subject} failed.\n\n{''.join(report.format()).rstrip()}")


def _is_plumbing(filename: str) -> bool:
    package = os.path.dirname(os.path.dirname(__file__))
    return filename.startswith(("<frozen importlib", package + os.sep, import_module.__code__.co_filename))
