"""Celery's pytest plugin. A project overrides the small fixtures at the top to set up the others."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

NO_WORKER = os.environ.get("NO_WORKER")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "celery(**settings): settings for this test's celery_app")


def _default(name: str, make: Any) -> Any:
    return pytest.fixture(scope="session", name=name)(lambda: make())


celery_config = _default("celery_config", dict)  # settings
celery_parameters = _default("celery_parameters", dict)  # keywords for the app's constructor
celery_worker_parameters = _default("celery_worker_parameters", dict)  # keywords for start_worker
celery_worker_pool = _default("celery_worker_pool", lambda: "solo")
celery_includes = _default("celery_includes", tuple)  # modules that a worker imports
celery_class_tasks = _default("celery_class_tasks", list)  # task classes for the session's worker
celery_enable_logging = _default("celery_enable_logging", bool)
use_celery_app_trap = _default("use_celery_app_trap", bool)


@contextmanager
def _app(
    request: pytest.FixtureRequest, config: Any, parameters: Any, logs: bool, trap: bool
) -> Iterator[Any]:
    # Imported late, as below, so that loading the plugin does not hide imports from a coverage tool.
    from potatoq.compat.celery.contrib.testing.app import TestApp, setup_default_app

    marker = request.node.get_closest_marker("celery")
    app = TestApp(
        config={**config, **(marker.kwargs if marker else {})}, enable_logging=logs, **parameters or {}
    )
    with setup_default_app(app, use_trap=trap):
        yield app


def _worker(app: Any, includes: Any, pool: Any, parameters: Any) -> Iterator[Any]:
    from potatoq.compat.celery.contrib.testing.worker import start_worker

    if NO_WORKER:
        yield None
        return
    for module in includes:
        app.loader.import_task_module(module)
    with start_worker(app, pool=pool, **parameters) as worker:
        yield worker


@pytest.fixture
def celery_app(
    request: pytest.FixtureRequest,
    celery_config: Any,
    celery_parameters: Any,
    celery_enable_logging: bool,
    use_celery_app_trap: bool,
) -> Iterator[Any]:
    """An app for one test."""
    with _app(request, celery_config, celery_parameters, celery_enable_logging, use_celery_app_trap) as app:
        yield app


@pytest.fixture(scope="session")
def celery_session_app(
    request: pytest.FixtureRequest,
    celery_config: Any,
    celery_parameters: Any,
    celery_enable_logging: bool,
    use_celery_app_trap: bool,
) -> Iterator[Any]:
    """An app for all tests, which is the current one unless the trap is set."""
    with _app(request, celery_config, celery_parameters, celery_enable_logging, use_celery_app_trap) as app:
        if not use_celery_app_trap:
            app.set_current()
            app.set_default()
        yield app


@pytest.fixture
def celery_worker(
    celery_app: Any, celery_includes: Any, celery_worker_pool: Any, celery_worker_parameters: Any
) -> Iterator[Any]:
    """A worker for `celery_app`."""
    yield from _worker(celery_app, celery_includes, celery_worker_pool, celery_worker_parameters)


@pytest.fixture(scope="session")
def celery_session_worker(
    celery_session_app: Any,
    celery_includes: Any,
    celery_class_tasks: Any,
    celery_worker_pool: Any,
    celery_worker_parameters: Any,
) -> Iterator[Any]:
    """A worker for `celery_session_app`."""
    for task in celery_class_tasks:
        celery_session_app.register_task(task)
    yield from _worker(celery_session_app, celery_includes, celery_worker_pool, celery_worker_parameters)


@pytest.fixture
def depends_on_current_app(celery_app: Any) -> None:
    celery_app.set_current()
