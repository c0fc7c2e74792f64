"""`potatoq task`."""

from collections.abc import Iterator
from dataclasses import asdict

import click

from potatoq.admin.tasks import Place, Sighting, Whereabouts, locate
from potatoq.cli.invocation import OTHER_BACKENDS, Invocation
from potatoq.cli.output import json_option, print_json, timeout_option, timestamp
from potatoq.utils.printable import inert


@click.command()
@click.argument("task_id", metavar="ID")
@timeout_option
@json_option
@click.pass_obj
def task(cli: Invocation, task_id: str, timeout: float, as_json: bool) -> None:
    """Say where one task is. It fails if the task is not found."""
    if not task_id.strip():
        raise click.UsageError("The ID is empty. Give the id that `.delay()` returned.")
    is_guess = cli.guess_backend()
    found = locate(cli.app, task_id.strip(), timeout)
    if as_json:
        print_json(asdict(found))
    else:
        for line in _lines(found, is_guess):
            cli.echo(inert(line))
    if not found.is_known:
        raise click.exceptions.Exit(1)


def _lines(found: Whereabouts, is_guess: bool) -> Iterator[str]:
    for sighting in found.sightings:
        yield f"{sighting.task or 'The task'} {_where(sighting)}"
    if found.revoked:
        yield "It is revoked, so no Potatoq worker will start it."
    if found.state:
        yield f"Its stored state is {found.state}."
    if not found.is_known:
        yield f"There is no trace of {found.id!r}. A task that succeeds without a result leaves none."
        if is_guess:
            yield OTHER_BACKENDS
        yield from (f"Not searched: {place}." for place in found.unsearched)


def _where(seen: Sighting) -> str:
    at = timestamp(seen.at) if seen.at else "an unknown time"
    match seen.place:
        case Place.READY:
            return f"is ready, at place {seen.position:,} in the queue {seen.queue}."
        case Place.THROTTLED:
            return f"waits for a rate or concurrency limit, in the queue {seen.queue}."
        case Place.DELAYED:
            holder = f"the memory of {seen.worker}" if seen.worker else "the broker"
            return f"is delayed until {at}, in {holder}, for the queue {seen.queue}."
        case Place.RESERVED:
            return f"is prefetched by {seen.worker}, and has not started."
        case Place.RUNNING:
            return f"has been running on {seen.worker} since {at}."
        case Place.FAILED:
            return f"failed at {at} ({seen.error}). See `potatoq failed show {seen.letter_id}`."
