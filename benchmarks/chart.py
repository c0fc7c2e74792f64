"""Draws the main rows as an SVG of bar charts, which follows the reader's light or dark setting."""

from collections.abc import Iterator
from html import escape
from statistics import median

from benchmarks.figures import Record, Samples
from benchmarks.report import label, number
from benchmarks.rows import ROWS, Row
from benchmarks.trial import BenchmarkError

PANELS = {
    "drain": "Draining a backlog on Redis",
    "batched": "The same, with Potatoq in batches of 32",
    "results": "Draining, with results stored",
    "delay": "Sending with .delay()",
    "latency": "A round trip to an idle worker",
    "memory": "Memory of the whole worker",
    "rabbitmq": "Draining on RabbitMQ",
    "postgres": "Draining on PostgreSQL",
    "sqlite": "Draining on SQLite, syncing each commit",
    "sqlite-nosync": "Draining on SQLite, not syncing",
}
MARGIN, PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, HEADING, LINE = 20, 410, 160, 180, 44, 22
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --ours: #c2570c; --peer: #a3adb8; }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9da7b3; --ours: #f0883e; --peer: #566170; }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink); }
.title { font-size: 14px; font-weight: 600; }
.note { font-size: 12px; fill: var(--faint); }
.paper { fill: var(--paper); }
.ours text { font-weight: 600; }
.ours rect { fill: var(--ours); }
.peer rect { fill: var(--peer); }
.yardstick rect { fill: none; stroke: var(--peer); }
line { stroke: var(--ink); }
"""


def as_svg(record: Record) -> str:
    panels = [
        (title, ROWS[name], samples) for name, title in PANELS.items() if (samples := record.samples(name))
    ]
    if not panels:
        raise BenchmarkError(f"The chart needs one of the rows {', '.join(PANELS)}.")
    shapes, top = [], MARGIN
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, panel in enumerate(pair):
            shapes += [
                f'<g transform="translate({MARGIN + column * PANEL_WIDTH} {top})">',
                *_panel(*panel),
                "</g>",
            ]
        top += HEADING + LINE * max(len(samples) for _, _, samples in pair) + MARGIN
    width, height = MARGIN + 2 * PANEL_WIDTH, top + LINE + MARGIN // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img">',
            "<title>Potatoq beside its peers</title>",
            f"<style>{STYLE}</style>",
            '<rect class="paper" width="100%" height="100%" rx="6"/>',
            *shapes,
            _text(MARGIN, top + 10, f"Bars are medians and lines are ranges, on {record.hardware}.", "note"),
            "</svg>\n",
        ]
    )


def _panel(title: str, row: Row, samples: Samples) -> Iterator[str]:
    yield _text(0, 14, title, "title")
    yield _text(0, 32, f"{row.unit}; {'more' if row.more_is_better else 'less'} is better", "note")
    stretch = BAR_WIDTH / max(max(values) for values in samples.values())
    for place, (contestant, values) in enumerate(samples.items()):
        kind = "ours" if contestant == row.contestants[0] else "peer" if contestant.is_peer else "yardstick"
        low, middle, high = (pick(values) * stretch for pick in (min, median, max))
        yield f'<g class="{kind}" transform="translate({LABEL_WIDTH} {HEADING + place * LINE})">'
        yield _text(-LABEL_WIDTH, 12, label(row, contestant))
        yield f'<rect width="{middle:.1f}" height="15" rx="2"/>'
        yield f'<line x1="{low:.1f}" x2="{high:.1f}" y1="7.5" y2="7.5"/>'
        yield _text(high + 6, 12, number(median(values)))
        yield "</g>"


def _text(x: float, y: float, words: str, kind: str = "plain") -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y:.0f}">{escape(words)}</text>'
