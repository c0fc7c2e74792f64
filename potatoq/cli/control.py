"""`potatoq status`, `inspect` and `control`. Probes read their output and exit codes, which are Celery's."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import click

from potatoq.app.control import flatten_reply
from potatoq.cli.group import EXIT_UNAVAILABLE
from potatoq.cli.invocation import Invocation
from potatoq.cli.output import counted
from potatoq.cli.params import NAMES, SECONDS
from potatoq.utils.printable import inert
from potatoq.worker.control.panel import Panel, Usage

_SHOW_ARGUMENTS = ("active", "reserved", "scheduled", "query_task")
# An app's own commands may take secrets, so other arguments stay out of the audit trail.
_AUDITED = ("task_id", "task_name", "rate_limit", "soft", "hard", "queue", "n", "max", "min")


class NoReply(click.ClickException):
    exit_code = EXIT_UNAVAILABLE  # type: ignore[misc,unused-ignore]

    def __init__(self, note: str = "") -> None:
        advice = "Check that a worker runs on this broker, and the names in -d, or wait longer with -t."
        super().__init__(f"No nodes replied within time constraint{note}\n{advice}")


def _remote_options(command: Callable[..., None]) -> Callable[..., None]:
    options: list[Callable[..., Any]] = [
        click.option("-t", "--timeout", type=SECONDS, default=1.0, help="Seconds to wait for a reply."),
        click.option("-d", "--destination", type=NAMES, help="Ask only these workers."),
        click.option("-j", "--json", "as_json", is_flag=True, help="Print JSON."),
        click.pass_obj,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _command_arguments(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--list", "listing", is_flag=True, help="List the commands.")(command)
    command = click.argument("words", nargs=-1, metavar="[ARGUMENT]...")(command)
    return click.argument("name", required=False, metavar="COMMAND")(command)


@click.command()
@_remote_options
def status(invocation: Invocation, timeout: float, destination: list[str] | None, as_json: bool) -> None:
    """List the workers that answer."""
    show = None if as_json else lambda reply: _show(invocation, reply, with_body=False)
    replies = invocation.app.control.ping(destination or None, timeout, callback=show)
    _finish_inspection(invocation, replies, as_json)


@click.command()
@_command_arguments
@_remote_options
def inspect(
    invocation: Invocation,
    name: str | None,
    words: Sequence[str],
    listing: bool,
    timeout: float,
    destination: list[str] | None,
    as_json: bool,
) -> None:
    """Ask running workers a question, such as ping, active or stats."""
    if listing:
        return _list_commands(invocation, "inspect")
    arguments = _read_arguments(invocation, "inspect", name, words)
    if name in _SHOW_ARGUMENTS:
        invocation.record("worker.reveal", destination or "every worker", str(name))
    show = None if as_json else lambda reply: _show(invocation, reply)
    replies = invocation.app.control.broadcast(
        str(name), arguments, destination or None, reply=True, timeout=timeout, callback=show
    )
    return _finish_inspection(invocation, replies, as_json)


@click.command()
@_command_arguments
@_remote_options
def control(
    invocation: Invocation,
    name: str | None,
    words: Sequence[str],
    listing: bool,
    timeout: float,
    destination: list[str] | None,
    as_json: bool,
) -> None:
    """Give running workers an order, such as revoke, rate_limit or shutdown."""
    if listing:
        return _list_commands(invocation, "control")
    arguments = _read_arguments(invocation, "control", name, words)
    show = None if as_json else lambda reply: _show(invocation, reply)
    options = {"destination": destination or None, "reply": True, "timeout": timeout, "callback": show}
    client = invocation.app.control
    stored = name in ("revoke", "terminate", "revoke_by_stamped_headers") or (
        name == "rate_limit" and not destination
    )
    named = ", ".join(f"{key}={arguments[key]}" for key in _AUDITED if key in arguments)
    invocation.record(f"worker.{name}", destination or "every worker", named)
    try:
        if stored:
            replies = getattr(client, str(name))(**arguments, **options)
        else:
            replies = client.broadcast(str(name), arguments, **options)
    except (TypeError, ValueError) as error:
        raise click.UsageError(f"{error}\nUsage: {name} {Panel.meta[str(name)].signature or ''}") from None
    if not replies:
        raise NoReply(
            ". The order is stored, and Potatoq workers follow it when they start." if stored else ""
        )
    if as_json:
        click.echo(json.dumps(replies, default=str))
    return None


def _commands(kind: str) -> dict[str, Usage]:
    return {name: usage for name, usage in sorted(Panel.meta.items()) if usage.type == kind and usage.visible}


def _list_commands(invocation: Invocation, kind: str) -> None:
    if invocation.given_app:
        _ = invocation.app_with_tasks  # whose modules may register commands
    rows = [
        (f"{name} {usage.signature or ''}".strip(), usage.help or "")
        for name, usage in _commands(kind).items()
    ]
    formatter = click.HelpFormatter()
    with formatter.section(f"{kind.capitalize()} Commands"):
        formatter.write_dl(rows)
    invocation.echo(formatter.getvalue().rstrip())


def _read_arguments(
    invocation: Invocation, kind: str, name: str | None, words: Sequence[str]
) -> dict[str, Any]:
    if name and name not in _commands(kind):
        _ = invocation.app_with_tasks  # whose modules may register it
    if (usage := _commands(kind).get(name or "")) is None:
        problem = f"Command {name} not recognized" if name else "No command is given"
        raise click.UsageError(f"{problem}. Available {kind} commands: {', '.join(_commands(kind))}")
    named = usage.args or ()
    misuse = click.UsageError(f"Command {name!r} takes arguments: {usage.signature or 'none'}")
    required = min(len(named), (usage.signature or "").partition("[")[0].count("<"))
    if len(words) < required or (len(words) > len(named) and not usage.variadic):
        raise misuse
    try:
        arguments = {key: (read or str)(word) for (key, read), word in zip(named, words, strict=False)}
    except (KeyError, ValueError):
        raise misuse from None
    return arguments | ({usage.variadic: list(words[len(named) :])} if usage.variadic else {})


def _finish_inspection(invocation: Invocation, replies: list[dict[str, Any]], as_json: bool) -> None:
    if not replies:
        raise NoReply
    answers = flatten_reply(replies)
    if as_json:
        click.echo(json.dumps(answers, default=str))
    elif not invocation.quiet:
        invocation.echo(f"\n{counted(len(answers), 'node')} online.")


def _show(invocation: Invocation, reply: dict[str, Any], with_body: bool = True) -> None:
    arrow = "" if invocation.quiet else "-> "
    for node, answer in reply.items():
        failed = isinstance(answer, dict) and "error" in answer
        verdict = (
            click.style("ERROR", fg="red", bold=True) if failed else click.style("OK", fg="green", bold=True)
        )
        click.echo(f"{arrow} {click.style(inert(f'{node}: '), fg='cyan', bold=True)}{verdict}")
        if with_body:
            invocation.echo(textwrap.indent(_as_text(answer), "    "))


def _as_text(answer: Any) -> str:
    if isinstance(answer, list):
        return "\n".join(f"* {item}" for item in answer) or "- empty -"
    if isinstance(answer, dict) and ("ok" in answer or "error" in answer):
        return textwrap.indent(_as_text(answer.get("ok", answer.get("error"))), "    ")
    return answer if isinstance(answer, str) else json.dumps(answer, indent=4, sort_keys=True, default=str)
