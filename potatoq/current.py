"""Which app and which task the calling code belongs to."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
