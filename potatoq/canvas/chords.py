"""Turning the members of a chord into the one value that its body gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from potatoq import states
from potatoq.backends.chords import Arrival
from potatoq.brokers.outbox import open_outbox
from potatoq.exceptions import BackendError, ChordError


@dataclass(frozen=True, slots=True)
class Failure:
    task_id: str
    error: BaseException

    def as_chord_error(self) -> ChordError:
        cause = self.error.__cause__ if isinstance(self.error, ChordError) else None
        error = ChordError(f"Dependency {self.task_id} raised {cause or self.error!r}")
        error.__cause__ = cause or self.error
        return error


def arrive(backend: Any, request: Any, state: str, value: Any) -> list[Any] | Failure | None:
    """Count a member. Return the chord's values or its failure if this member has to act on them."""
    if not backend.chords:
        _let_backend_count(backend, request, state, value)
        return None
    failed = state != states.SUCCESS
    record = backend.encode([1, request.id, state, backend.encode_result(value, state)])
    records = backend.chords.arrive(request.group, Arrival(request.id, request.group_index, record, failed))
    if records is None:
        return None
    verdict = _verdict(backend, request, records)
    if isinstance(verdict, Failure) and failed and verdict.task_id == request.id:
        verdict = Failure(request.id, value)  # the very object, which a serializer may not give back
    return verdict


def close(backend: Any, group_id: str, verdict: list[Any] | Failure) -> None:
    """Forget a chord once its verdict has taken effect. Until then, a repeat must get the claim again."""
    forget = partial(backend.chords.close, group_id, failed=isinstance(verdict, Failure))
    if outbox := open_outbox.get():
        outbox.after_finish.append(forget)
    else:
        forget()


def _verdict(backend: Any, request: Any, records: Sequence[bytes]) -> list[Any] | Failure:
    try:
        members = [backend.decode(record)[1:] for record in records]
        for task_id, state, value in members:
            if state != states.SUCCESS:
                return Failure(task_id, backend.exception_to_python(value))
        shape = backend.restore_group(request.group, cache=False)
    except BackendError:
        raise
    except Exception as error:  # as when workers disagree about the result serializer
        return Failure(request.id, error)
    if shape is None or not any(hasattr(member, "results") for member in shape.results):
        return [value for _, _, value in members]
    values = {task_id: value for task_id, _, value in members}
    placed: set[str] = set()
    return [*_nested(shape, values, placed)] + [
        value for task_id, value in values.items() if task_id not in placed
    ]


def _nested(result: Any, values: dict[str, Any], placed: set[str]) -> Any:
    if hasattr(result, "results"):
        return [_nested(member, values, placed) for member in result.results]
    placed.add(result.id)
    if result.id not in values:  # it ended under another id than the saved group knows
        return result.result
    return values[result.id]


def store_at_once(backend: Any, request: Any, state: str, value: Any, traceback: str | None = None) -> None:
    """Write a record now, ahead of the finish step, for a reader that cannot wait for that."""
    outbox = open_outbox.get()
    staged = outbox.staged.pop(request.id, None) if outbox else None
    held_back = open_outbox.set(None)
    try:
        backend.store_result(request.id, value, state, traceback, request=request)
    finally:
        open_outbox.reset(held_back)
        if outbox and staged:
            outbox.staged[request.id] = staged


def _let_backend_count(backend: Any, request: Any, state: str, value: Any) -> None:
    """Such a backend reads the members' stored results, so this one's cannot wait in the outbox."""
    if hasattr(backend, "count_member"):  # one from another package, whose base class guards its count
        backend.count_member(request, state, value)
    else:
        store_at_once(backend, request, state, value)
        backend.on_chord_part_return(request, state, value)
