"""How a failure becomes a message and an exit code."""

from __future__ import annotations

import click

from potatoq.utils.printable import inert, mask_passwords

EXIT_MISCONFIGURED = 2
EXIT_UNAVAILABLE = 69  # EX_UNAVAILABLE, which Celery's probes exit with too


class NoReply(click.ClickException):
    exit_code = EXIT_UNAVAILABLE  # type: ignore[misc,unused-ignore]

    def __init__(self, note: str = "") -> None:
        advice = "Check that a worker runs on this broker, and the names in -d, or wait longer with -t."
        super().__init__(f"No nodes replied within time constraint{note}\n{advice}")


def explain(error: Exception, ctx: click.Context) -> click.ClickException | None:
    """Return a message for an error that the user can mend, or None for one that needs its traceback."""
    from potatoq.exceptions import AlreadyRegistered, BackendError, ImproperlyConfigured, OperationalError

    if isinstance(error, AlreadyRegistered | ImproperlyConfigured):
        lines, exit_code = [], EXIT_MISCONFIGURED
    elif isinstance(error, OperationalError):
        lines, exit_code = ["Check that the broker is running, and its URL (-b)."], EXIT_UNAVAILABLE
    elif isinstance(error, BackendError):
        lines = ["Check that the backend is running, and its URL (--result-backend)."]
        exit_code = EXIT_UNAVAILABLE
    else:
        return None
    if ctx.obj and not any([ctx.obj.given_app, *map(ctx.params.get, ("broker", "config"))]):
        lines.append("No app was named. Add -A, or -b with the broker's URL.")
    explained = click.ClickException(printable("\n".join([str(error), *lines])))
    vars(explained)["exit_code"] = exit_code
    return explained


def printable(message: str) -> str:
    return inert(mask_passwords(message), keep="\n\t")
