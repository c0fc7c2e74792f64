"""Throwaway apps, which need no server and leave the process as they found it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any, NoReturn

from potatoq import current
from potatoq.app.log import Logging
from potatoq.compat.app import Celery
from potatoq.compat.celery.contrib.testing import tasks as tasks

DEFAULT_TEST_CONFIG: dict[str, Any] = {
    "accept_content": {"json"},
    "broker_url": "memory://",
    "enable_utc": True,
    "result_backend": "cache+memory://",
    "timezone": "UTC",
    "worker_hijack_root_logger": False,
    "worker_log_color": False,
}


class Trap:
    """Stands in for the current app, to expose code that was not handed its own."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # mock and inspect probe for these
            raise AttributeError(name)
        raise RuntimeError(f"Test depends on current_app, whose {name!r} it has read. Pass the app instead.")


class UnitLogging(Logging):
    """Leaves logging to the test runner."""

    def setup(self, *args: Any, **options: Any) -> None:
        return None


def TestApp(
    name: str | None = None,
    config: dict[str, Any] | None = None,
    enable_logging: bool = False,
    set_as_current: bool = False,
    log: Any = UnitLogging,
    **options: Any,
) -> Celery:
    app = Celery(
        name or "celery.tests", set_as_current=set_as_current, log=None if enable_logging else log, **options
    )
    app.add_defaults(deepcopy(DEFAULT_TEST_CONFIG) | (config or {}))
    return app


TestApp.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it from a test's imports


@contextmanager
def _restoring_current_app() -> Iterator[None]:
    own, default = current.app(), current.default_app
    try:
        yield
    finally:
        current.set_app(own)
        current.set_default_app(default)


@contextmanager
def set_trap(app: Celery) -> Iterator[None]:
    trap: Any = Trap()
    with _restoring_current_app():
        current.set_app(trap)
        current.set_default_app(trap)
        yield


@contextmanager
def setup_default_app(app: Celery, use_trap: bool = False) -> Iterator[None]:
    """When the block ends, close `app` and make the earlier app current again."""
    closing = nullcontext() if app is current.app() else app
    with closing, _restoring_current_app(), set_trap(app) if use_trap else nullcontext():
        yield
