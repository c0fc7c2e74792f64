"""The potatoq command."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from potatoq.cli.group import potatoq
from potatoq.cli.invocation import Invocation
from potatoq.compat import alias

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq


def main() -> None:
    """Run the command line and exit."""
    alias.install()
    potatoq.main(prog_name="potatoq")


def start(app: Potatoq, argv: Sequence[str] | None = None) -> Any:
    """Run a command on an app that is loaded already, and return its exit code. This is `app.start`."""
    return potatoq.main(argv, prog_name="potatoq", standalone_mode=False, obj=Invocation(app))
