"""`potatoq dashboard`."""

from __future__ import annotations

import logging
import os
import socket
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from potatoq.cli.invocation import Invocation
from potatoq.cli.params import SECONDS
from potatoq.exceptions import OperationalError

if TYPE_CHECKING:
    from potatoq.dashboard.users import Role

_SECRET_VARIABLE = "POTATOQ_DASHBOARD_SECRET"
_SHORTEST_PASSWORD = 8


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND]")
@click.option("--host", default="127.0.0.1", show_default=True, help="Listen on this address.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=5556, show_default=True, help="0 takes any free port."
)
@click.option("--users", "users_file", metavar="FILE", help="Who may sign in. Without it, a link is printed.")
@click.option(
    "-t", "--timeout", type=SECONDS, default=1.0, show_default=True, help="Seconds that workers get to reply."
)
@click.pass_context
def dashboard(ctx: click.Context, host: str, port: int, users_file: str | None, timeout: float) -> None:
    """Serve the web dashboard."""
    if missing := [name for name in ("fastapi", "uvicorn", "argon2", "itsdangerous") if not find_spec(name)]:
        raise click.UsageError(
            f"The dashboard needs {', '.join(missing)}. In Potatoq's source, run: pip install '.[dashboard]'"
        )
    if ctx.invoked_subcommand is None:
        _serve(ctx.obj, host, port, users_file, timeout)


def _serve(cli: Invocation, host: str, port: int, users_file: str | None, timeout: float) -> None:
    import uvicorn

    from potatoq.dashboard.access import Access
    from potatoq.dashboard.server import assemble
    from potatoq.dashboard.users import read_users

    access = Access([] if users_file is None else read_users(users_file), os.environ.get(_SECRET_VARIABLE))
    app = cli.app_with_tasks
    cli.guess_backend()
    with suppress(OperationalError):  # the pages report it
        cli.guess_schedule()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with _listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        cli.echo(f"The dashboard is at {url}")
        if access.link_token:
            # In the fragment, which reaches no server's or proxy's log.
            cli.echo(
                f"Sign in as an operator with this link, which works once: {url}#link={access.link_token}"
            )
        config = uvicorn.Config(assemble(app, access, timeout), log_level="warning", ws="none")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # an unset shell variable must not mean every address
        raise click.UsageError("--host is empty. For every address, give 0.0.0.0.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise click.UsageError(f"Cannot listen: {error.strerror}. Choose another --host or --port.") from None


@dashboard.command()
@click.argument("name")
@click.option(
    "--role", type=click.Choice(["viewer", "operator"]), default="viewer", show_default=True, help="The role."
)
def user(name: str, role: Role) -> None:
    """Ask for a password, and print an entry to append to the file of --users."""
    from potatoq.dashboard.users import User, hash_password

    password = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    if len(password) < _SHORTEST_PASSWORD:
        raise click.UsageError(f"A password needs {_SHORTEST_PASSWORD} characters or more.")
    click.echo(User(name, role, hash_password(password)).as_toml())
