"""Lua scripts, read from their files."""

from functools import cached_property
from hashlib import sha1
from pathlib import Path


class Script:
    """Files that run as one script, in this order. They are read on first use."""

    def __init__(self, *paths: Path) -> None:
        self._paths = paths

    def load(self) -> bytes:
        return self.sha

    @cached_property
    def source(self) -> bytes:
        return b"\n".join(path.read_bytes() for path in self._paths)

    @cached_property
    def sha(self) -> bytes:
        return sha1(self.source, usedforsecurity=False).hexdigest().encode()


def bundled(*names: str) -> Script:
    return Script(*(Path(__file__).with_name("lua") / f"{name}.lua" for name in names))
