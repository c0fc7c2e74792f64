"""`potatoq status`. Probes read its exit code and its lines about workers, which are Celery's."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import click

from potatoq.admin import status as admin
from potatoq.admin.status import QueueStatus
from potatoq.admin.workers import answering, ask, together
from potatoq.cli import control
from potatoq.cli.invocation import Invocation
from potatoq.cli.output import counted, duration, print_json, print_table, timestamp
from potatoq.exceptions import BrokerUnavailable
from potatoq.utils.printable import inert, mask_passwords

_WATCH_SECONDS = 2.0
_COUNTS = ("ready", "running", "delayed", "throttled", "failed")


@dataclass(frozen=True)
class _Report:
    queues: list[QueueStatus]
    workers: list[dict[str, Any]]
    beat: dict[str, str | None]
    warnings: list[str]
    delayed_in_all: int | None  # where the broker cannot count them by queue


@click.command()
@click.option("-w", "--watch", is_flag=True, allow_from_autoenv=False, help="Repeat until interrupted.")
@control.remote_options
def status(
    cli: Invocation, watch: bool, timeout: float, destination: list[str] | None, as_json: bool
) -> None:
    """Show the queues, the workers and who leads beat.

    It fails if no worker answers. With -d it only pings those workers, as a probe should.
    """
    if destination and watch:
        raise click.UsageError("--watch shows the whole cluster. Leave out -d.")
    if destination:
        control.ping(cli, timeout, destination, as_json)
    elif watch:
        _watch(cli, timeout, as_json)
    else:
        _show_once(cli, timeout, as_json)


def _show_once(cli: Invocation, timeout: float, as_json: bool) -> None:
    report = _read(cli, timeout)
    if as_json:
        print_json(asdict(report))
    else:
        _print(cli, report)
    if not report.workers:
        raise control.NoReply


def _watch(cli: Invocation, timeout: float, as_json: bool) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            began = time.time()
            try:
                report: _Report | str = _read(cli, timeout)
            except BrokerUnavailable as error:
                report = mask_passwords(str(error))
            _print_frame(cli, report, began, as_json)
            time.sleep(max(0.0, began + _WATCH_SECONDS - time.time()))


def _print_frame(cli: Invocation, report: _Report | str, now: float, as_json: bool) -> None:
    if as_json:
        click.echo(
            json.dumps({"at": now, **({"error": report} if isinstance(report, str) else asdict(report))})
        )
        return
    click.clear()
    cli.echo(f"{timestamp(now)}\n")
    if isinstance(report, str):
        cli.echo(f"{inert(report)}\nTrying again.")
    else:
        _print(cli, report)


def _read(cli: Invocation, timeout: float) -> _Report:
    app = cli.app
    # A beat, or a worker with a broken command, answers only the ping.
    pinged, workers = together(partial(ask, app, "ping", timeout), partial(answering, app, timeout))
    queues = admin.queues(app, also=[name for worker in workers for name in worker.queues])
    if cli.given_app and not all(worker.is_potatoq for worker in workers):
        app = cli.app_with_tasks  # whose limits Celery would ignore
    nodes = [{"name": each.name, "kind": each.kind, "queues": each.queues} for each in workers]
    others = {name for name, _ in pinged} - {each.name for each in workers}
    nodes += ({"name": name, "kind": None, "queues": ()} for name in sorted(others))
    warnings = list(admin.warnings(app, queues, workers))
    return _Report(queues, nodes, admin.beat_leaders(app), warnings, app.broker.inspection.delayed_in_all())


def _print(cli: Invocation, report: _Report) -> None:
    if report.queues:
        print_table(["QUEUE", *map(str.upper, _COUNTS), "OLDEST", ""], map(_row, report.queues))
    else:
        cli.echo("The broker has no queues yet.")
    if report.delayed_in_all:
        cli.echo(f"Delayed, in all queues: {report.delayed_in_all:,}. Set state_url to list them.")
    if any(queue.estimated for queue in report.queues):
        cli.echo("~ marks an estimate.")
    cli.echo()
    for line in _node_lines(report):
        click.echo(line)
    for schedule, leader in report.beat.items():
        cli.echo(inert(f"Beat for {schedule}: {f'led by {leader}' if leader else 'no leader'}."))
    if not report.beat:
        cli.echo("No Potatoq beat has run on this broker.")
    for warning in report.warnings:
        cli.echo(f"Warning: {inert(warning)}", err=True)


def _node_lines(report: _Report) -> Iterator[str]:
    for node in report.workers:
        name = click.style(inert(f"{node['name']}: "), fg="cyan", bold=True)
        details = (
            inert(f"  ({node['kind']}: {', '.join(node['queues']) or 'no queue'})") if node["kind"] else ""
        )
        yield f"->  {name}{click.style('OK', fg='green', bold=True)}{details}"
    yield f"\n{counted(len(report.workers), 'node')} online." if report.workers else "No worker answers."


def _row(queue: QueueStatus) -> list[str]:
    def shown(name: str) -> str:
        count = getattr(queue, name)
        return "?" if count is None else f"{'~' * (name in queue.estimated)}{count:,}"

    unknown_age = "?" if queue.ready else "-"
    age = unknown_age if queue.oldest_age is None else duration(queue.oldest_age)
    return [queue.name, *map(shown, _COUNTS), age, "paused" * queue.paused]
