"""Helpers for options that take one value or several."""

from collections.abc import Iterable, Mapping
from typing import Any


def maybe_list(value: Any) -> Any:
    """Wrap a single value in a list. None stays None; a string or a signature is a single value."""
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return value if value is None or several else [value]
