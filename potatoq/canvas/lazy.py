"""A list whose items come from an iterator, which is read no further than someone has looked."""

from __future__ import annotations

from collections import UserList
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any


class LazyList(UserList[Any], list[Any]):
    """Iterating and testing for emptiness are lazy. Anything else reads to the end.

    It derives from `list` only so that serializers take it for one.
    """

    def __init__(self, source: Iterable[Any] = ()) -> None:
        self._read: list[Any] = []
        self._unread = iter(source)

    @property
    def data(self) -> list[Any]:  # type: ignore[override]
        self._read.extend(self._unread)
        return self._read

    def __iter__(self) -> Iterator[Any]:
        for position in count():
            if position == len(self._read):
                self._read.extend(islice(self._unread, 1))
            if position == len(self._read):
                return
            yield self._read[position]

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)
