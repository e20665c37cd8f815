"""How the figures of two reports differ."""

from collections import defaultdict
from typing import Any

from petsctorch.memory.census import OWNERS
from petsctorch.memory.report import FIGURES, NOT_WATCHED, Report
from petsctorch.memory.sections import NOTICEABLE, Section, job_title, owned
from petsctorch.memory.units import format_size

_GROWTH = "steady growth per second"


def _highest(report: Report) -> dict[str, int]:
    """Return each comparable figure's largest value on any rank or node."""
    values = defaultdict(list)
    for node in report["nodes"]:
        values["node peak (estimated)"].append(node["peak"])
    for rank in report["ranks"]:
        for name, label in FIGURES.items():
            values[label].append(rank[name])
        if NOT_WATCHED not in report["notes"]:
            values[_GROWTH].append(rank["steady_growth"]["rate"] if rank["steady_growth"] else 0)
        for name, nbytes in owned(rank).items():
            values[f"owner: {OWNERS[name]}"].append(nbytes)
        for phase in rank["phases"]:
            values[f"peak in phase: {phase['name']}"].append(phase["peak_rss"])
    known = {label: [size for size in sizes if size is not None] for label, sizes in values.items()}
    return {label: max(sizes) for label, sizes in known.items() if sizes}


def compare_reports(before: Report, after: Report) -> list[dict[str, Any]]:
    """Return each figure's highest value in both reports, and its change."""
    old, new = _highest(before), _highest(after)
    return [
        {
            "figure": label,
            "before": old.get(label),
            "after": new.get(label),
            "change": new[label] - old[label] if label in old and label in new else None,
        }
        for label in old | new
    ]


def comparison_section(before: Report, after: Report) -> Section:
    section = Section("The highest on any rank", ["figure", "before>", "after>", "change>", "%>"])
    for row in compare_reports(before, after):
        old, new, change = row["before"], row["after"], row["change"]
        if max(abs(old or 0), abs(new or 0)) >= (1 if row["figure"] == _GROWTH else NOTICEABLE):
            share = f"{change / old:+.0%}" if change is not None and old >= NOTICEABLE else ""
            sizes = [format_size(old), format_size(new), format_size(change, signed=True)]
            section.rows.append([row["figure"], *sizes, share])
    section.notes = [
        f"{when}: {job_title(r)}" for when, r in (("Before", before), ("After", after))
    ]
    section.notes.append("Owners, and their percentages, are from each rank's fullest census.")
    return section
