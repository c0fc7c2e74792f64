"""`potatoq check` and `potatoq report`."""

import platform
import warnings
from importlib.metadata import distributions

import click

from potatoq import __version__
from potatoq.admin import check as admin
from potatoq.app.registry import DuplicateTaskNameWarning
from potatoq.app.settings import SETTINGS
from potatoq.cli.invocation import Invocation
from potatoq.cli.output import counted, json_option, print_json
from potatoq.utils.printable import inert, mask_passwords

_LIBRARIES = {"amqp", "celery", "click", "django", "hiredis", "kombu", "psycopg", "redis"}


@click.command()
@click.option("--external", multiple=True, metavar="GLOB", help="Tasks that another app defines. Repeatable.")
@click.option("--offline", is_flag=True, help="Leave out the check that reads the broker.")
@json_option
@click.pass_obj
def check(cli: Invocation, external: tuple[str, ...], offline: bool, as_json: bool) -> None:
    """List the app's tasks, and find what a deploy would break.

    It finds two tasks with one name, misspelt settings, schedule entries and routes that point at
    nothing, and tasks that earlier workers had, that are gone, and whose messages still wait.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DuplicateTaskNameWarning)  # they are findings below
        app = cli.app_with_tasks
    names = admin.task_names(app)
    findings = [*admin.check_code(app, external), *(() if offline else admin.check_waiting(app, external))]
    if as_json:
        print_json({"tasks": names, "findings": [finding._asdict() for finding in findings]})
    else:
        listing = [] if cli.quiet else [f"  {name}" for name in names]
        summary = f"{counted(len(names), 'task')}, {counted(len(findings), 'problem')}."
        for line in (*listing, *(finding.message for finding in findings), summary):
            cli.echo(inert(line))
    if findings:
        raise click.exceptions.Exit(1)


@click.command()
@click.pass_obj
def report(cli: Invocation) -> None:
    """Print versions and settings for a bug report, with secrets masked."""
    app = cli.app_with_tasks
    installed = {(found.name or "").lower(): found for found in distributions()}
    lines = [
        f"potatoq {__version__}, {platform.python_implementation()} {platform.python_version()}",
        platform.platform(),
        ", ".join(f"{name} {installed[name].version}" for name in sorted(_LIBRARIES.intersection(installed))),
        f"app: {type(app).__name__}({app.main!r}), {counted(len(admin.task_names(app)), 'task')}",
        "",
    ]
    for name, value in app.conf.table().items():
        if name == "beat_schedule":
            value = list(value)  # the entries hold task arguments
        lines.append(f"{name}: {value!r}" if name in SETTINGS else f"{name}: (the app's own; not shown)")
    cli.echo(mask_passwords("\n".join(lines)))
