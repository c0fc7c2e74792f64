"""`potatoq schedule`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import click

from potatoq.admin import schedules
from potatoq.app.base import Potatoq
from potatoq.cli.invocation import Invocation
from potatoq.cli.output import json_option, print_json, print_table, timestamp


@click.group()
def schedule() -> None:
    """List and steer periodic tasks."""


def _app(cli: Invocation) -> Potatoq:
    if several := cli.guess_schedule():
        raise click.UsageError(
            f"The broker has several schedules: {', '.join(several)}. Name an app with -A."
        )
    return cli.app_with_tasks


@schedule.command("list")
@json_option
@click.pass_obj
def list_(cli: Invocation, /, as_json: bool) -> None:
    """Show each entry with its last and next run."""
    app = _app(cli)
    entries, leader = schedules.list_entries(app), schedules.leader(app)
    if as_json:
        print_json({"leader": leader, "entries": [asdict(entry) for entry in entries]})
        return
    rows = (_row(entry, has_app=bool(cli.given_app or app.conf.beat_schedule)) for entry in entries)
    print_table(["NAME", "TASK", "SCHEDULE", "LAST RUN", "NEXT RUN", "RUNS", "STATE"], rows)
    cli.echo(f"\nThe beat {leader} leads." if leader else "\nNo beat is running. `potatoq beat` starts one.")


def _row(entry: schedules.EntryStatus, has_app: bool) -> list[object]:
    times = [timestamp(moment) if moment else "-" for moment in (entry.last_run, entry.next_run)]
    state = "enabled" if entry.enabled else "disabled"
    if entry.problem:
        state = f"broken: {entry.problem}"
    elif has_app and not entry.task:
        state += ", not in beat_schedule"
    return [entry.name, entry.task or "-", entry.schedule or "-", *times, entry.runs, state]


@schedule.command()
@click.argument("name")
@click.pass_obj
def disable(cli: Invocation, /, name: str) -> None:
    """Stop sending an entry, on every beat, until it is enabled."""
    with _explained(name):
        schedules.set_enabled(_app(cli), name, False)
    cli.record("schedule.disable", name)
    cli.echo(f"Disabled {name!r}.")


@schedule.command()
@click.argument("name")
@click.pass_obj
def enable(cli: Invocation, /, name: str) -> None:
    """Send an entry again, from its next due time."""
    with _explained(name):
        schedules.set_enabled(_app(cli), name, True)
    cli.record("schedule.enable", name)
    cli.echo(f"Enabled {name!r}.")


@schedule.command()
@click.argument("name")
@click.pass_obj
def run(cli: Invocation, /, name: str) -> None:
    """Send an entry's task now, as an extra run, and print its id."""
    with _explained(name):
        task_id = schedules.run_now(_app(cli), name)
    cli.echo(task_id or "The task's apply_async returned no id.")
    cli.record("schedule.run", name)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except schedules.UnknownEntry as error:
        raise click.UsageError(str(error)) from None
    except (TypeError, ValueError) as error:
        raise click.ClickException(f"The entry {name!r} is broken: {error}") from error
