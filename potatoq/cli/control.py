"""`potatoq inspect` and `control`. Probes read their output and exit codes, which are Celery's."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from typing import Any

import click

from potatoq.app.control import flatten_reply
from potatoq.cli.group import EXIT_UNAVAILABLE
from potatoq.cli.invocation import Invocation
from potatoq.cli.output import counted, json_option
from potatoq.cli.params import NAMES, SECONDS, stacked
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


remote_options = stacked(
    click.option("-t", "--timeout", type=SECONDS, default=1.0, help="Seconds to wait for a reply."),
    click.option("-d", "--destination", type=NAMES, help="Ask only these workers."),
    json_option,
    click.pass_obj,
)
_command_arguments = stacked(
    click.argument("name", required=False, metavar="COMMAND"),
    click.argument("words", nargs=-1, metavar="[ARGUMENT]..."),
    click.option("--list", "listing", is_flag=True, help="List the commands."),
)


def ping(cli: Invocation, timeout: float, destination: list[str], as_json: bool) -> None:
    show = None if as_json else lambda reply: _show(cli, reply, with_body=False)
    _finish_inspection(cli, cli.app.control.ping(destination, timeout, callback=show), as_json)


@click.command()
@_command_arguments
@remote_options
def inspect(
    cli: Invocation,
    name: str | None,
    words: Sequence[str],
    listing: bool,
    timeout: float,
    destination: list[str] | None,
    as_json: bool,
) -> None:
    """Ask running workers a question, such as ping, active or stats."""
    if listing:
        return _list_commands(cli, "inspect")
    arguments = _read_arguments(cli, "inspect", name, words)
    if name in _SHOW_ARGUMENTS:
        cli.record("worker.reveal", destination or "every worker", str(name))
    show = None if as_json else lambda reply: _show(cli, reply)
    replies = cli.app.control.broadcast(
        str(name), arguments, destination or None, reply=True, timeout=timeout, callback=show
    )
    return _finish_inspection(cli, replies, as_json)


@click.command()
@_command_arguments
@remote_options
def control(
    cli: Invocation,
    name: str | None,
    words: Sequence[str],
    listing: bool,
    timeout: float,
    destination: list[str] | None,
    as_json: bool,
) -> None:
    """Give running workers an order, such as revoke, rate_limit or shutdown."""
    if listing:
        return _list_commands(cli, "control")
    arguments = _read_arguments(cli, "control", name, words)
    show = None if as_json else lambda reply: _show(cli, reply)
    options = {"destination": destination or None, "reply": True, "timeout": timeout, "callback": show}
    client = cli.app.control
    stored = name in ("revoke", "terminate", "revoke_by_stamped_headers") or (
        name == "rate_limit" and not destination
    )
    named = ", ".join(f"{key}={arguments[key]}" for key in _AUDITED if key in arguments)
    if stored and name == "rate_limit":  # as the dashboard records it
        cli.record("rate_limit.set", arguments["task_name"], str(arguments["rate_limit"]))
    else:
        cli.record(f"worker.{name}", destination or "every worker", named)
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


def _list_commands(cli: Invocation, kind: str) -> None:
    if cli.given_app:
        _ = cli.app_with_tasks  # whose modules may register commands
    rows = [
        (f"{name} {usage.signature or ''}".strip(), usage.help or "")
        for name, usage in _commands(kind).items()
    ]
    formatter = click.HelpFormatter()
    with formatter.section(f"{kind.capitalize()} Commands"):
        formatter.write_dl(rows)
    cli.echo(formatter.getvalue().rstrip())


def _read_arguments(cli: Invocation, kind: str, name: str | None, words: Sequence[str]) -> dict[str, Any]:
    if name and name not in _commands(kind):
        _ = cli.app_with_tasks  # whose modules may register it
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


def _finish_inspection(cli: Invocation, replies: list[dict[str, Any]], as_json: bool) -> None:
    if not replies:
        raise NoReply
    answers = flatten_reply(replies)
    if as_json:
        click.echo(json.dumps(answers, default=str))
    elif not cli.quiet:
        cli.echo(f"\n{counted(len(answers), 'node')} online.")


def _show(cli: Invocation, reply: dict[str, Any], with_body: bool = True) -> None:
    arrow = "" if cli.quiet else "-> "
    for node, answer in reply.items():
        failed = isinstance(answer, dict) and "error" in answer
        verdict = (
            click.style("ERROR", fg="red", bold=True) if failed else click.style("OK", fg="green", bold=True)
        )
        click.echo(f"{arrow} {click.style(inert(f'{node}: '), fg='cyan', bold=True)}{verdict}")
        if with_body:
            cli.echo(textwrap.indent(_as_text(answer), "    "))


def _as_text(answer: Any) -> str:
    if isinstance(answer, list):
        return "\n".join(f"* {item}" for item in answer) or "- empty -"
    if isinstance(answer, dict) and ("ok" in answer or "error" in answer):
        return textwrap.indent(_as_text(answer.get("ok", answer.get("error"))), "    ")
    return answer if isinstance(answer, str) else json.dumps(answer, indent=4, sort_keys=True, default=str)
