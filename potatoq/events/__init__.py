"""Sending, receiving and summing up monitoring events."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from potatoq.events.dispatcher import EventDispatcher
from potatoq.events.receiver import EventReceiver
from potatoq.protocol.events import Event, group_from

if TYPE_CHECKING:
    from potatoq.events import state

__all__ = ["Event", "EventDispatcher", "EventReceiver", "Events", "group_from"]

T = TypeVar("T")


class Events:
    """`app.events`: the classes of this package, bound to one app."""

    def __init__(self, app: Any) -> None:
        self.app = app

    @cached_property
    def Dispatcher(self) -> type[EventDispatcher]:
        return self._bound(EventDispatcher)

    @cached_property
    def Receiver(self) -> type[EventReceiver]:
        return self._bound(EventReceiver)

    @property
    def State(self) -> type[state.State]:
        from potatoq.events.state import State

        return State

    @contextmanager
    def default_dispatcher(
        self, hostname: str | None = None, enabled: bool = True, buffer_while_offline: bool = False
    ) -> Iterator[EventDispatcher]:
        with self.Dispatcher(None, hostname, enabled, None, buffer_while_offline) as dispatcher:
            yield dispatcher

    def _bound(self, cls: type[T]) -> type[T]:
        return type(cls.__name__, (cls,), {"app": self.app, "__module__": cls.__module__})
