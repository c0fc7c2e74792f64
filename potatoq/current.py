"""Which app and which task the calling code belongs to."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq

    Frame = tuple[Any, Any, "Frame | None"]

# A linked stack of (task, request, the frame below). Plain tuples, since every run pushes one.
frame: ContextVar[Frame | None] = ContextVar("potatoq.frame", default=None)


def task() -> Any:
    """Return the innermost task that is running, or None."""
    top = frame.get()
    return top[0] if top else None


def request() -> Any:
    """Return the innermost request that came from a worker or `apply()`, or None."""
    top = frame.get()
    while top and top[1].called_directly:
        top = top[2]
    return top[1] if top else None


class _ThreadsApp(threading.local):
    app: Potatoq | None = None


_thread = _ThreadsApp()
default_app: Potatoq | None = None  # for threads that have chosen none
latest_app: Potatoq | None = None
# What `app()` creates in a process that has no app. The import alias names the Celery class here.
fallback_class = "potatoq.app.base:Potatoq"


def app() -> Potatoq:
    """Return this thread's app, or the default one, or the one that any thread chose last."""
    # The third choice keeps a shared task in a web server's thread from publishing to the wrong broker.
    return _thread.app or default_app or latest_app or _create_fallback()


def app_or_default(given: Potatoq | None = None) -> Potatoq:
    return app() if given is None else given


def set_app(chosen: Potatoq | None) -> None:
    global latest_app
    _thread.app = latest_app = chosen


def set_default_app(chosen: Potatoq | None) -> None:
    global default_app
    default_app = chosen


def _create_fallback() -> Potatoq:
    global latest_app
    loader = "potatoq.app.loader:ConfigModuleLoader"
    created: Potatoq = resolve_name(fallback_class)("default", loader=loader, fixups=(), set_as_current=False)
    latest_app = created
    return created
