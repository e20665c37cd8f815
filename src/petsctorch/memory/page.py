"""Render a report as one HTML page, with no script and nothing to fetch."""

import html
import math
from typing import Any

from petsctorch.memory import growth_sections, sections
from petsctorch.memory.census import OWNERS
from petsctorch.memory.report import Report
from petsctorch.memory.sections import Rank, Section
from petsctorch.memory.units import format_size

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM, _RIGHT = 960, 230, 78, 14, 26, 16
_PHASE_ROW = 18
_MOST_PHASE_ROWS = 12
_PALETTE = (
    "#b4bcc6 #d1495b #2a9d8f #3a6ea5 #7b52ab #ee8f2e #9c755f #7a1f2b "
    "#e86fb0 #5fb4e5 #c9b72e #86b049 #8d99ae #567d7a #f1d9a7 #40454c"
)
_COLOURS = dict(zip(OWNERS, _PALETTE.split(), strict=True))
_STYLE = """
:root { color-scheme: light dark; --faint: #8883; --soft: #7b838d; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.4em; overflow-wrap: anywhere; }
h2 { font-size: 1.05em; margin: 1.5em 0 .3em; }
p { margin: .3em 0; overflow-wrap: anywhere; }
.note { color: var(--soft); font-size: .9em; }
.table { overflow: auto; max-height: 44em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .15em 1.3em .15em 0; text-align: left; border-bottom: 1px solid var(--faint); }
td { white-space: pre; }
.right { text-align: right; }
.code { font-family: ui-monospace, monospace; font-size: .9em; }
svg { width: 100%; height: auto; }
svg text { font-size: 12px; fill: var(--soft); }
svg line { stroke: var(--faint); }
svg rect { fill: #3a6ea566; }
svg rect + text { fill: CanvasText; }
polyline { fill: none; stroke: #8d99ae; stroke-width: 1; stroke-linejoin: round; }
polyline.focus { stroke: #d1495b; stroke-width: 2; }
details { border-top: 1px solid var(--faint); padding: .4em 0; }
summary { cursor: pointer; }
.bar { display: flex; height: 14px; margin: .3em 0; }
.legend span { white-space: nowrap; margin-right: 1em; font-size: .9em; }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .35em; }
"""


def _text(value: object) -> str:
    return html.escape(sections.printable(str(value)))


def as_html(report: Report) -> str:
    """Return the page. All that comes from the report is escaped, or formatted as a number."""
    ranks, focus = report["ranks"], sections.rank_in_focus(report)
    title = _text(f"Memory of {sections.job_title(report)}")
    top = report["peak_rss"] or 1
    end = max(rank["seconds"] for rank in ranks) or 1.0
    present = [
        name for name in OWNERS if any(_owned(rank).get(name, 0) > top / 500 for rank in ranks)
    ]
    legend = " ".join(
        f'<span><i style="background:{_COLOURS[name]}"></i>{_text(OWNERS[name])}</span>'
        for name in present
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        "style-src 'unsafe-inline'\">",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        *(f"<p>{_text(line)}</p>" for line in sections.headlines(report)),
        *(f"<p><strong>{_text(line)}</strong></p>" for line in growth_sections.headlines(report)),
        f"<h2>RSS over time, with rank {_text(focus['rank'])} in red</h2>",
        _chart(ranks, focus, top, end, phases=[]),
        _section(sections.ranks_section(report, brief=False)),
        _section(sections.nodes_section(report, brief=False)),
        *map(_section, growth_sections.job_sections(report, brief=False)),
        *map(_section, sections.function_sections(report)),
        f'<h2>Each rank, with its owners at its fullest</h2><p class="legend">{legend}</p>',
        *(_details(rank, rank is focus, top, end) for rank in ranks),
        "</html>\n",
    ]
    return "\n".join(parts)


def _owned(rank: Rank) -> dict[str, int]:
    return {name: max(0, nbytes or 0) for name, nbytes in sections.owned(rank).items()}


def _details(rank: Rank, is_open: bool, top: int, end: float) -> str:
    bar = "".join(
        f'<span style="width:{nbytes / top:.2%};background:{_COLOURS[name]}" '
        f'title="{_text(OWNERS[name])}: {format_size(nbytes)}"></span>'
        for name, nbytes in _owned(rank).items()
        if nbytes > top / 2000
    )
    label = f"Rank {rank['rank']}: peak {format_size(rank['peak_rss'])}, {rank['status']}"
    phases = sorted(rank["phases"], key=lambda phase: phase["start"])[:_MOST_PHASE_ROWS]
    tables = growth_sections.rank_sections(rank) + sections.rank_sections(rank)
    return (
        f"<details{' open' * is_open}><summary>{_text(label)}"
        f'<span class="bar">{bar}</span></summary>'
        f"{_chart([rank], rank, top, end, phases)}"
        f"{''.join(map(_section, tables))}</details>"
    )


def _section(section: Section) -> str:
    styles = [
        ' class="right"' if h.endswith(">") else ' class="code"' if h in ("", "source") else ""
        for h in section.headings
    ]

    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}{s}>{_text(c)}" for s, c in zip(styles, cells, strict=True))

    head = row("th", [heading.removesuffix(">") for heading in section.headings])
    body = "".join(row("td", cells) for cells in section.rows)
    notes = "".join(f'<p class="note">{_text(note)}</p>' for note in section.notes)
    table = f'<div class="table"><table>{head}{body}</table></div>'
    return f"<h2>{_text(section.title)}</h2>{table}{notes}"


def _chart(ranks: list[Rank], focus: Rank, top: int, end: float, phases: list[Any]) -> str:
    def x(seconds: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * seconds / end

    def y(nbytes: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * nbytes / top

    shapes = []
    for level in range(0, int(top) + 1, 2 ** max(0, math.ceil(math.log2(top / 6)))):
        shapes.append(
            f'<line x1="{_LEFT}" x2="{x(end):.0f}" y1="{y(level):.0f}" y2="{y(level):.0f}"/>'
            f'<text x="{_LEFT - 6}" y="{y(level) + 4:.0f}" text-anchor="end">'
            f"{format_size(level)}</text>"
        )
    decade = 10 ** math.floor(math.log10(end / 8))
    step = next(decade * factor for factor in (1, 2, 5, 10) if end / (decade * factor) <= 8)
    for tick in (step * n for n in range(int(end / step) + 1)):
        shapes.append(
            f'<text x="{x(tick):.0f}" y="{_HEIGHT - 8}" text-anchor="middle">{tick:g} s</text>'
        )
    for rank in sorted(ranks, key=lambda rank: rank is focus):
        points = " ".join(f"{x(seconds):.0f},{y(rss):.0f}" for seconds, rss in rank["timeline"])
        style = ' class="focus"' * (rank is focus)
        shapes.append(
            f'<polyline{style} points="{points}">'
            f"<title>rank {_text(rank['rank'])}</title></polyline>"
        )
    for row, phase in enumerate(phases):
        left, right, level = x(phase["start"]), x(phase["end"]), _HEIGHT + row * _PHASE_ROW
        late = left > _WIDTH / 2
        shapes.append(
            f'<rect x="{left:.0f}" y="{level}" width="{max(2, right - left):.0f}" height="15"/>'
            f'<text x="{left + (-4 if late else 4):.0f}" y="{level + 12}" '
            f'text-anchor="{"end" if late else "start"}">{_text(phase["name"])}</text>'
        )
    box = f"0 0 {_WIDTH} {_HEIGHT + len(phases) * _PHASE_ROW}"
    return f'<svg viewBox="{box}" role="img" aria-label="RSS over time">{"".join(shapes)}</svg>'
