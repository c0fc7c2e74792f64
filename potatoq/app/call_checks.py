"""Mistakes in a call to `apply_async`, caught while the caller can still see them."""

import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from potatoq.app.conf_problems import SettingWarning
from potatoq.utils.functional import maybe_list

_CALL_OPTIONS = (
    *("args", "kwargs", "argsrepr", "kwargsrepr", "task_id", "headers", "shadow", "link", "link_error"),
    *("countdown", "eta", "expires", "time_limit", "soft_time_limit", "retry", "retry_policy"),
    *("queue", "exchange", "routing_key", "priority", "serializer", "compression", "connection"),
    *("ignore_result", "unique_for", "idempotency_key", "enqueue_on_commit"),
)


def checked_arguments(args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    args, kwargs = args or (), kwargs or {}
    if not isinstance(args, list | tuple):
        raise TypeError(f"A task's args must be a list or tuple, not {type(args).__name__}. Write (value,).")
    if type(kwargs) is not dict:
        if not isinstance(kwargs, Mapping):
            raise TypeError(
                f"A task's kwargs must be a mapping, not {type(kwargs).__name__}. "
                "Positional arguments go in one tuple, as in apply_async((1, 2))."
            )
        kwargs = dict(kwargs)
    return args, kwargs


def checked_links(option: str, given: Any) -> Any:
    """A worker would find out only after the task had run."""
    links = maybe_list(given)
    for link in links or ():
        if not isinstance(link, Mapping):
            raise TypeError(f"{option} takes signatures, such as task.s(), not {type(link).__name__}.")
    return links


@lru_cache(maxsize=256)
def warn_if_misspelt(option: str) -> None:
    """An unknown option becomes a property, which apps rely on. One that is nearly ours is a mistake."""
    from difflib import get_close_matches

    if option not in _CALL_OPTIONS and (meant := get_close_matches(option, _CALL_OPTIONS, 1, 0.85)):
        message = f"{option} is not an option of apply_async, and has no effect. Did you mean {meant[0]}?"
        warnings.warn(message, SettingWarning, stacklevel=2)
