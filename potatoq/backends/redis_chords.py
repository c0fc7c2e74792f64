"""The chord counter in Redis. `lua/chord.lua` describes its keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from potatoq.backends.chords import Arrival
from potatoq.brokers.redis.scripts import Script

if TYPE_CHECKING:
    from potatoq.backends.redis import RedisBackend

_CHORD = Script(Path(__file__).with_name("lua") / "chord.lua")
_CELERY_SUFFIXES = (".j", ".t", ".s", ".d", ".c", "")


class RedisChordCounter:
    def __init__(self, backend: RedisBackend) -> None:
        self._backend = backend
        self._lifetime = math.ceil(backend.chord_expires or 0)
        self._ordered = int(bool(backend.transport_options.get("result_chord_ordered", True)))

    def open(self, group_id: str) -> None:
        self._run("open", group_id)

    def set_size(self, group_id: str, size: int) -> None:
        self._run("set_size", group_id, size)

    def grow(self, group_id: str, task_id: str) -> None:
        self._run("grow", group_id, task_id)

    def arrive(self, group_id: str, arrival: Arrival) -> Sequence[bytes] | None:
        score = "+inf" if arrival.index is None else arrival.index
        member = arrival.member, score, arrival.record, int(arrival.failed)
        records: list[bytes] | None = self._run("arrive", group_id, *member, self._ordered)
        return records

    def close(self, group_id: str, *, failed: bool) -> None:
        self._run("close", group_id, "failed" if failed else "sent")

    def _run(self, operation: str, group_id: str, *arguments: Any) -> Any:
        backend = self._backend
        keys = [backend.group_key(group_id, suffix) for suffix in _CELERY_SUFFIXES]
        keys.append(f"{backend.global_keyprefix}potatoq:v1:chord:{group_id}")
        return backend.run_script(_CHORD, keys, (operation, self._lifetime, *arguments))
