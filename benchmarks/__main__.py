"""Measure Potatoq beside its peers, interleaved, and print medians with their range."""

import argparse
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import report
from benchmarks.contestants import Contestant
from benchmarks.experiments import FULL, QUICK, Experiment, Figures, Scale
from benchmarks.rows import QUICK_ROWS, ROWS, Row
from benchmarks.trial import BenchmarkError
from tests.support.install import ensure_installed
from tests.support.servers import SERVERS

Run = tuple[Experiment, Contestant]
NAMES = sorted({contestant.name for row in ROWS.values() for contestant in row.contestants})


def main() -> None:
    options = parse_arguments()
    scale = QUICK if options.quick else FULL
    scale = replace(scale, rounds=options.rounds or scale.rounds, seconds=options.seconds or scale.seconds)
    names = options.rows or list(QUICK_ROWS if options.quick else ROWS)
    fields = {ROWS[name]: choose(ROWS[name], options) for name in names}
    runs = list(dict.fromkeys((row.experiment, each) for row, field in fields.items() for each in field))
    if not runs:
        sys.exit("None of those contestants takes part in those rows.")
    contestants = list(dict.fromkeys(contestant for _, contestant in runs))
    ensure_installed(*{SERVERS[contestant.server] for contestant in contestants})

    figures = measure(runs, scale)
    table = {
        row: {each: [sample[row.figure] for sample in figures[row.experiment, each]] for each in field}
        for row, field in fields.items()
        if field
    }
    print(report.describe_machine(), scale, sep="\n")
    for row, samples in table.items():
        print("", *report.describe_row(row, samples), sep="\n")
    print("", *report.describe_guarantees(contestants), sep="\n")
    if options.json:
        save(options.json, scale, table)


def choose(row: Row, options: argparse.Namespace) -> tuple[Contestant, ...]:
    if options.only:
        return tuple(contestant for contestant in row.contestants if contestant.name in options.only)
    return row.essential() if options.quick else row.contestants


def measure(runs: list[Run], scale: Scale) -> dict[Run, list[Figures]]:
    figures: dict[Run, list[Figures]] = {run: [] for run in runs}
    for number in range(scale.rounds):
        # Every other round goes backwards, so that a drift in the machine's speed favours nobody.
        for experiment, contestant in reversed(runs) if number % 2 else runs:
            print(
                f"round {number + 1}/{scale.rounds}: {experiment.__name__}, {contestant.name}",
                file=sys.stderr,
            )
            figures[experiment, contestant].append(experiment(contestant, scale))
    return figures


def save(path: Path, scale: Scale, table: dict[Row, report.Samples]) -> None:
    rows = [
        {
            "title": row.title,
            "unit": row.unit,
            "samples": {each.name: values for each, values in samples.items()},
        }
        for row, samples in table.items()
    ]
    document = {"version": 1, "machine": report.describe_machine(), "scale": asdict(scale), "rows": rows}
    path.write_text(json.dumps(document, indent=2) + "\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument(
        "--quick", action="store_true", help="one short round, of the peers that targets name"
    )
    parser.add_argument("--only", action="append", choices=NAMES, help="this contestant; may be repeated")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--seconds", type=float, help="how long each timed part may take")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every sample")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
