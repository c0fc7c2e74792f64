"""Celery's helpers for functions and sequences."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from kombu.utils.functional import LRUCache, dictfilter, is_list, lazy, maybe_evaluate, memoize

from potatoq.utils.functional import maybe_list

__all__ = [
    "LRUCache",
    "chunks",
    "dictfilter",
    "is_list",
    "lazy",
    "maybe_evaluate",
    "maybe_list",
    "memoize",
    "noop",
]

T = TypeVar("T")


def noop(*args: object, **kwargs: object) -> None:
    """Accept anything and do nothing."""


def chunks(it: Iterable[T], n: int) -> Iterator[list[T]]:
    """Yield lists of `n` items, and then what is left."""
    if n < 1:
        raise ValueError(f"A chunk must hold at least one item, not {n}.")
    items = iter(it)
    return iter(lambda: list(islice(items, n)), [])
