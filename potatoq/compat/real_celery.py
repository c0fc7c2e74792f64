"""What the alias does when the real Celery was imported before it."""

import inspect
import sys
import warnings
from typing import Any

from potatoq.exceptions import CeleryWarning, ImproperlyConfigured

_FIX = (
    "Start the program with `potatoq run -- COMMAND`, or create the Potatoq app before anything "
    "imports celery."
)


def displace(loaded: list[str]) -> None:
    """Forget these modules, so that later imports get ours. Refuse if they already hold tasks."""
    if tasks := sorted(_registered_tasks()):
        raise ImproperlyConfigured(
            f"The real Celery was imported first and holds {len(tasks)} of your tasks, such as {tasks[0]}. "
            f"They would be published to its broker, not this app's. {_FIX}"
        )
    if "celery" in loaded:  # billiard alone means nothing: Kombu imports it wherever it is installed
        warnings.warn(
            "The real Celery was imported before Potatoq could stand in for it. Code that has already "
            f"imported from it keeps its signals and decorators, which Potatoq never sees. {_FIX}",
            CeleryWarning,
            stacklevel=4,
        )
    for name in loaded:
        del sys.modules[name]


def _registered_tasks() -> set[str]:
    state = sys.modules.get("celery._state")
    if state is None:
        return set()
    # A task that waits for an app is only a closure, or a lazy proxy, around its function.
    functions: list[Any] = [
        inspect.getclosurevars(finalizer).nonlocals.get("fun")
        for finalizer in state._on_app_finalizers
        if inspect.isfunction(finalizer)
    ]
    names: set[str] = set()
    for app in state._apps:
        names.update(app._tasks)
        functions += [object.__getattribute__(proxy, "_Proxy__args")[0] for proxy in app._pending]
    names.update(f"{function.__module__}.{function.__name__}" for function in functions if function)
    return {name for name in names if not name.startswith("celery.")}
