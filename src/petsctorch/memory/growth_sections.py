"""What a report says about steady growth, for the terminal and the page alike."""

from typing import Any

from petsctorch.memory.report import Report
from petsctorch.memory.sections import MOST_ROWS, Rank, Section, objects_section, where
from petsctorch.memory.units import format_duration, format_size

# The lines' rates, as a share of the rank's.
_TOO_LITTLE, _TOO_MUCH = 0.5, 1.5
_MEASURES = {
    "rss": "RSS",
    "allocated": "allocated memory, ahead of RSS",
    "mapped": "allocated memory that is never written, so not RSS",
}


def _per_second(rate: int) -> str:
    return f"{format_size(rate, signed=True)}/s"


def _traced_share(growth: dict[str, Any]) -> float:
    return sum(line["rate"] for line in growth["lines"]) / max(1, growth["rate"])


def _growing(report: Report) -> list[Rank]:
    """Return the ranks that grow steadily, fastest first."""
    ranks = [rank for rank in report["ranks"] if rank["steady_growth"]]
    return sorted(ranks, key=lambda rank: -rank["steady_growth"]["rate"])


def headlines(report: Report) -> list[str]:
    """Return the fastest growth, and the node that would be full first."""
    if not (ranks := _growing(report)):
        return []
    growth = ranks[0]["steady_growth"]
    finding = f"Steady growth on {len(ranks):,} of {len(report['ranks']):,} ranks, fastest"
    finding = finding if len(ranks) > 1 else "Steady growth"
    finding += f" on rank {ranks[0]['rank']}: {_per_second(growth['rate'])}"
    if growth["measure"] == "mapped":
        finding += " that is allocated and never written"
    if _TOO_LITTLE < _traced_share(growth) < _TOO_MUCH:
        finding += f", most of all at {where(growth['lines'][0])}"
    lines = [f"{finding}."]
    if nodes := [node for node in report["nodes"] if node["seconds_until_full"] is not None]:
        node = min(nodes, key=lambda node: node["seconds_until_full"])
        lines.append(
            f"If it went on, the {format_size(node['memory'])} of {node['host']} would be full "
            f"{format_duration(node['seconds_until_full'])} later (estimated)."
        )
    return lines


def job_sections(report: Report, *, brief: bool) -> list[Section]:
    """Return the growing ranks; with `brief`, only the fastest, and the details of the first."""
    if not (ranks := _growing(report)):
        return []
    section = Section(
        "Steady growth (estimated by sampling)", ["rank>", "rate>", "growth>", "from>", "to>", "of"]
    )
    for rank in ranks[: MOST_ROWS if brief else None]:
        growth = rank["steady_growth"]
        sizes = [_per_second(growth["rate"]), format_size(growth["bytes"], signed=True)]
        times = [f"{growth[end]:.1f} s" for end in ("start", "end")]
        measure = _MEASURES.get(growth["measure"], growth["measure"])
        section.rows.append([str(rank["rank"]), *sizes, *times, measure])
    if len(section.rows) < len(ranks):
        section.notes.append(f"The fastest {len(section.rows)} of {len(ranks):,} growing ranks.")
    if not ranks[0]["steady_growth"]["lines"]:
        section.notes.append(
            f"Tracing did not find the lines on rank {ranks[0]['rank']}: "
            "a longer run, outside any debugger, may show them."
        )
    return [section, *rank_sections(ranks[0])] if brief else [section]


def rank_sections(rank: Rank) -> list[Section]:
    """Return the lines, phases and objects of one rank's steady growth."""
    if not (growth := rank["steady_growth"]):
        return []
    on_rank = f"on rank {rank['rank']}"
    rows = [[_per_second(line["rate"]), where(line), line["source"]] for line in growth["lines"]]
    title = f"Lines whose memory stays {on_rank} (estimated by tracing)"
    sections = [Section(title, ["rate>", "line", "source"], rows)]
    if (share := _traced_share(growth)) <= _TOO_LITTLE:
        sections[0].notes.append(
            "Most of the growth is at other lines; a longer run may show them."
        )
    elif share >= _TOO_MUCH:
        sections[0].notes.append("These are allocated bytes. RSS counts only those written to.")
    if any(phase["name"] for phase in growth["phases"]):
        rows = [[_per_second(p["rate"]), p["name"] or "(in no phase)"] for p in growth["phases"]]
        title = f"Phases whose memory stays {on_rank} (estimated by tracing)"
        sections.append(Section(title, ["rate>", "phase"], rows))
    if growth["censuses"]:
        early, late = growth["censuses"]
        title = f"Objects that piled up {on_rank}, from the census at {early:.1f} s to {late:.1f} s"
        sections.append(objects_section(title, growth["objects"], signed=True))
    return [section for section in sections if section.rows]
