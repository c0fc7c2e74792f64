"""Stamps: labels on the tasks of a workflow, for monitoring and for revoking them together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

# Options by name. The one called "stamped_headers" lists which of them are stamps.
Stamps = dict[str, Any]


class StampingVisitor(ABC):
    """Is shown each part of a workflow. What a method returns is stamped on all tasks in that part."""

    @abstractmethod
    def on_signature(self, sig: Any, **headers: Any) -> Stamps | None: ...

    def on_group_start(self, group: Any, **headers: Any) -> Stamps | None:
        return {}

    def on_group_end(self, group: Any, **headers: Any) -> None:
        return None

    def on_chain_start(self, chain: Any, **headers: Any) -> Stamps | None:
        return {}

    def on_chain_end(self, chain: Any, **headers: Any) -> None:
        return None

    def on_chord_header_start(self, sig: Any, **headers: Any) -> Stamps | None:
        return self.on_group_start(sig.header, **headers)

    def on_chord_header_end(self, sig: Any, **headers: Any) -> None:
        self.on_group_end(sig.header, **headers)

    def on_chord_body(self, sig: Any, **headers: Any) -> Stamps | None:
        return {}

    def on_callback(self, callback: Any, **headers: Any) -> Stamps | None:
        return {}

    def on_errback(self, errback: Any, **headers: Any) -> Stamps | None:
        return {}


def stamps_of(options: dict[str, Any]) -> Stamps:
    return {name: options[name] for name in options.get("stamped_headers") or () if name in options}


def merge_stamps(*sources: Stamps | None, append: bool = False) -> Stamps:
    """Join stamps. Of two values for one name the earlier wins, or with `append` both are listed."""
    merged: Stamps = {}
    names: dict[str, None] = {}
    for source in filter(None, sources):
        values = {name: value for name, value in source.items() if name != "stamped_headers"}
        names |= dict.fromkeys(source.get("stamped_headers", values))
        merged = _joined(merged, values, append)
    return {**merged, "stamped_headers": list(names)}


def _joined(first: Any, second: Any, append: bool) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        shared = {key: _joined(first[key], second[key], append) for key in first.keys() & second.keys()}
        return first | second | shared
    if not append and not (isinstance(first, list) and isinstance(second, list)):
        return first
    first, second = (value if isinstance(value, list) else [value] for value in (first, second))
    return first + [item for item in second if item not in first]
