"""A flow as the nested signatures that travel in a message, in shapes that Celery continues too.

A fork never has its members' `chord` and `group_id` written here: whoever starts it sets them, and a
Celery worker may choose another group id when it does.
"""

from __future__ import annotations

from typing import Any

from potatoq.canvas.flow import Flow, Fork
from potatoq.canvas.signatures import Options


def whole(flow: Flow) -> Options:
    """Return one signature that shows all of the flow, and that reads back as the same flow."""
    if len(flow) == 1 and not isinstance(flow[0], Fork):
        return dict(flow[0])
    return _workflow("chain", None, tasks=[_unit(unit) for unit in _units(flow)])


def led_by_first(flow: Flow) -> Options:
    """Return the signature of the flow's first step, with the others in its option `chain`."""
    first, *later = _units(flow)
    sig = _unit(first)
    if later:
        sig["options"] = {**sig["options"], "chain": [_unit(unit) for unit in reversed(later)]}
    return sig


def as_chain_field(flow: Flow) -> list[Options]:
    return [_unit(unit) for unit in reversed(_units(flow))]


def _units(flow: Flow) -> list[Flow]:
    """Cut after each task: forks and the task that follows them are one signature, a chord."""
    units: list[Flow] = [[]]
    for step in flow:
        units[-1].append(step)
        if not isinstance(step, Fork):
            units.append([])
    return [unit for unit in units if unit]


def _unit(unit: Flow) -> Options:
    first, *body = unit
    if not isinstance(first, Fork):
        return dict(first)
    members = [whole(member) for member in first.members]
    if body:
        return _workflow("chord", first.id, kwargs={}, header=members, body=_unit(body))
    return _workflow("group", first.id, tasks=members)


def _workflow(kind: str, own_id: str | None, /, **parts: Any) -> Options:
    return {
        "task": f"celery.{kind}",
        "args": (),
        "kwargs": parts,
        "options": {"task_id": own_id} if own_id else {},
        "subtask_type": kind,
        "immutable": False,
    }
