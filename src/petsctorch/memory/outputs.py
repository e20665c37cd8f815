"""Render a report as text, JSON or a page, and save it."""

import io
import json
import os
import shutil
from pathlib import Path

from petsctorch.memory import growth_sections, page, sections
from petsctorch.memory.report import Report
from petsctorch.memory.sections import Section, printable
from petsctorch.runtime.atomic import replacing

_LEAST_WIDTH = 100
as_html = page.as_html


def as_json(report: Report) -> str:
    return json.dumps(report) + "\n"


def as_text(report: Report) -> str:
    """Return the findings, in a length that does not grow with the number of ranks."""
    lines = [f"Memory of {sections.job_title(report)}", *sections.headlines(report)]
    lines += growth_sections.headlines(report)
    tables = [
        sections.ranks_section(report, brief=True),
        sections.nodes_section(report, brief=True),
        *growth_sections.job_sections(report, brief=True),
        *sections.rank_sections(sections.rank_in_focus(report)),
        *sections.function_sections(report),
    ]
    return "\n".join(map(printable, lines)) + "\n\n" + "\n".join(map(section_text, tables))


def section_text(section: Section) -> str:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, padding=(0, 0, 0, 2))
    for heading in section.headings:
        right = heading.endswith(">")
        table.add_column(
            heading.removesuffix(">"),
            justify="right" if right else "left",
            no_wrap=right,
            overflow="fold",
        )
    for row in section.rows:
        table.add_row(*map(printable, row))
    text = io.StringIO()
    width = max(_LEAST_WIDTH, shutil.get_terminal_size().columns)
    Console(file=text, width=width, markup=False, emoji=False, color_system=None).print(table)
    lines = [printable(section.title), *text.getvalue().splitlines()]
    lines += [f"  {printable(note)}" for note in section.notes]
    return "".join(f"{line.rstrip()}\n" for line in lines)


def save(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as partial:
        Path(partial).write_text(text, encoding="utf-8")
