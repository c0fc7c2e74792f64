"""Guards against a wait that could never end: inside a task, or for a task that is not committed yet."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from potatoq import current

E_WOULDBLOCK = (
    "Never call result.get() within a task! Once every slot waits, nothing is left to run what they "
    "wait for. Pass the result on with a chain (first.s() | second.s()), or collect several with a "
    "chord. If a slot is sure to be free, wait inside `with allow_join_result():`."
)

# None leaves the decision to whether a worker runs the calling code.
_join_allowed: ContextVar[bool | None] = ContextVar("potatoq.join_allowed", default=None)

# Raises if one of these ids waits for the caller's own transaction. `contrib.django` fills it in.
refuse_uncommitted: Callable[[Iterable[str]], None] | None = None


def task_join_will_block() -> bool:
    allowed = _join_allowed.get()
    if allowed is not None:
        return not allowed
    frame = current.frame.get()
    while frame and getattr(frame[1], "_outbox", None) is None:
        frame = frame[2]
    return frame is not None


def assert_will_not_block() -> None:
    if task_join_will_block():
        raise RuntimeError(E_WOULDBLOCK)


def assert_committed(results: Iterable[Any]) -> None:
    if refuse_uncommitted:
        refuse_uncommitted(task_id for result in results for task_id in result.as_list())


def allow_join_result() -> AbstractContextManager[None]:
    """Let a task wait for results inside the block."""
    return _allowing(True)


def denied_join_result() -> AbstractContextManager[None]:
    """Refuse to wait for results inside the block, as a worker does."""
    return _allowing(False)


@contextmanager
def _allowing(allowed: bool) -> Iterator[None]:
    previous = _join_allowed.set(allowed)
    try:
        yield
    finally:
        _join_allowed.reset(previous)
