"""What a report says, as titled tables of plain text, for the terminal and the page alike."""

import os
import statistics
from dataclasses import dataclass, field
from typing import Any

from petsctorch.memory.census import DROPPED, OWNERS
from petsctorch.memory.report import FIGURES, Report
from petsctorch.memory.units import format_size

Rank = dict[str, Any]

MOST_ROWS = 8
NOTICEABLE = 1 << 18
_WELL = ("finished", "running")


@dataclass
class Section:
    """A table with notes under it. A heading that ends in `>` has a column set to the right."""

    title: str
    headings: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def printable(text: str) -> str:
    """Show control characters and undecodable bytes as escapes, so that text stays text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.expandtabs(4))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def where(place: dict[str, Any]) -> str:
    return f"{os.path.basename(place['file'])}:{place['line']}"


def _in_trouble(report: Report) -> list[Rank]:
    """Return the ranks that did not finish, likeliest cause first."""

    def blame(rank: Rank) -> tuple[bool, int]:
        bystander = rank["status"] in ("unfinished", "no record", "killed by SIGTERM")
        return bystander, -(rank["peak_rss"] or 0)

    return sorted((rank for rank in report["ranks"] if rank["status"] not in _WELL), key=blame)


def rank_in_focus(report: Report) -> Rank:
    """Return the rank that brought the job down, or else the one with the highest peak."""
    troubled = [rank for rank in _in_trouble(report) if rank["peak_rss"]]
    return troubled[0] if troubled else report["ranks"][report["worst_rank"]]


def headlines(report: Report) -> list[str]:
    """Return the report's findings in a few sentences."""
    lines = []
    troubled = _in_trouble(report)
    for rank in troubled[:3]:
        what = {
            "failed": f"failed with exit code {rank['exit_code']}",
            "unfinished": "had not finished",
            "no record": "left no record",
        }.get(rank["status"], f"was {rank['status']}")
        if rank["peak_rss"]:
            what += f" at {format_size(rank['rss'])} (peak {format_size(rank['peak_rss'])})"
        if rank["last_phase"]:
            what += f"; last phase: {rank['last_phase']}"
        if line := rank["last_line"]:
            what += f"; last seen at {where(line)}: {line['source']}"
        lines.append(f"Rank {rank['rank']} {what}")
    if len(troubled) > 3:
        lines.append(f"{_count(len(troubled) - 3, 'more rank')} did not finish.")
    # The others may have been waiting for it.
    left = [rank for rank in report["ranks"] if rank["status"] == "finished" and rank["last_line"]]
    if left and troubled and troubled[0]["status"] == "unfinished":
        line = left[0]["last_line"]
        lines.append(
            f"Rank {left[0]['rank']} had ended; last seen at {where(line)}: {line['source']}"
        )
    if report["peak_rss"]:
        worst = report["ranks"][report["worst_rank"]]
        lines.append(
            f"Worst rank: {worst['rank']} on {worst['host']}, with a peak of "
            f"{format_size(worst['peak_rss'])}. Imbalance: {report['imbalance']:.2f} × the mean."
        )
    return lines + report["notes"]


def ranks_section(report: Report, *, brief: bool) -> Section:
    """With `brief`, a large job shows its worst ranks, and the spread of the rest."""
    ranks = report["ranks"]
    has_gpu = any(rank["gpu_reserved"] is not None for rank in ranks)
    names = [name for name in FIGURES if has_gpu or not name.startswith("gpu")]
    section = Section(
        "Ranks (measured)", ["rank>", "host", *(f"{FIGURES[name]}>" for name in names), "status"]
    )
    shown = ranks
    if brief and len(ranks) > 2 * MOST_ROWS:
        largest = sorted(ranks, key=lambda rank: -(rank["peak_rss"] or 0))
        first = _in_trouble(report)[:3] + largest
        shown = list({rank["rank"]: rank for rank in first}.values())[:MOST_ROWS]
        section.notes.append(
            f"The worst {len(shown)} of {len(ranks):,} ranks; JSON and HTML have all."
        )
    for rank in shown:
        sizes = ["~" * (rank["basis"][n] == "estimated") + format_size(rank[n]) for n in names]
        section.rows.append([str(rank["rank"]), rank["host"] or "", *sizes, rank["status"]])
    if shown is not ranks:
        known = [[rank[name] for rank in ranks if rank[name] is not None] for name in names]
        for label, pick in ("max", max), ("median", statistics.median), ("min", min):
            sizes = [format_size(pick(values) if values else None) for values in known]
            section.rows.append([label, "", *sizes, ""])
    if any("estimated" in rank["basis"].values() for rank in shown):
        section.notes.append("~ is estimated from an earlier measurement.")
    if not has_gpu:
        section.notes.append("GPU memory allocated and reserved: missing, as torch used no GPU.")
    return section


def nodes_section(report: Report, *, brief: bool) -> Section:
    nodes = sorted(report["nodes"], key=lambda node: -(node["peak"] or node["rss"] or 0))
    section = Section(
        "Nodes", ["host", "ranks>", "in use (sum of PSS)>", "peak (estimated)>", "sum of RSS>"]
    )
    for node in nodes[: MOST_ROWS if brief else None]:
        sizes = [format_size(node[name]) for name in ("pss", "peak", "rss")]
        section.rows.append([node["host"], str(node["ranks"]), *sizes])
    if len(section.rows) < len(nodes):
        section.notes.append(f"The fullest {len(section.rows)} of {len(nodes):,} nodes.")
    section.notes.append("Only the sum of RSS counts shared libraries once per rank.")
    return section


def _censuses(rank: Rank) -> dict[str, dict[str, Any]]:
    """Return the fullest census and the last, by the words that say which one it is."""
    fullest, last = rank["fullest"], rank["last"]
    if last["seconds"] == fullest["seconds"]:
        return {"at last": last}
    return {"at its fullest": fullest, "at last": last}


def _owners_section(rank: Rank) -> Section:
    moments, fullest = _censuses(rank), rank["fullest"]
    section = Section(
        f"Owners on rank {rank['rank']}", ["owner", *(f"{name}>" for name in moments), "basis"]
    )
    for name, label in OWNERS.items():
        entries = [census["owners"][name] for census in moments.values()]
        if any(entry["bytes"] is None or abs(entry["bytes"]) >= NOTICEABLE for entry in entries):
            basis = ", ".join(dict.fromkeys(entry["basis"] for entry in entries))
            section.rows.append([label, *(format_size(e["bytes"]) for e in entries), basis])
    section.rows.append(["RSS", *(format_size(c["rss"]) for c in moments.values()), "measured"])
    shares = [
        f"{census['explained']:.0%} {moment} ({census['seconds']:.1f} s)"
        for moment, census in moments.items()
        if census["explained"] is not None
    ]
    if shares:
        section.notes.append(f"Of the growth after imports, owners explain {' and '.join(shares)}.")
    if rank["peak_rss"] > 1.1 * fullest["rss"]:
        above = format_size(rank["peak_rss"] - fullest["rss"])
        section.notes.append(f"The peak was {above} higher, at a moment when no census was taken.")
    moment = max(moments, key=lambda moment: moments[moment]["dmdas"]["alive"])
    dmdas = moments[moment]["dmdas"]
    if rank["dmdas_made"] or dmdas["alive"]:
        made = "" if rank["dmdas_made"] is None else f"{rank['dmdas_made']} made; "
        saving = format_size(dmdas["pool_saving"]) if dmdas["pool_saving"] else "nothing"
        section.notes.append(
            f"DMDAs: {made}{dmdas['alive']} alive {moment}, {dmdas['distinct']} distinct. "
            f"The pool would save {saving} (estimated)."
        )
    return section


def objects_section(title: str, objects: list[dict[str, Any]], *, signed: bool = False) -> Section:
    rows = [
        [
            format_size(one["bytes"], signed=signed),
            f"{one['count']:{'+' * signed}}",
            one["description"],
            one["variable"],
        ]
        for one in objects[:MOST_ROWS]
        if one["bytes"] >= NOTICEABLE
    ]
    section = Section(title, ["size>", "count>", "object", "variable"], rows)
    if any(row[-1] == DROPPED for row in rows):
        section.notes.append(f"{DROPPED} objects stay until destroy() or PETSc.garbage_cleanup().")
    return section


def rank_sections(rank: Rank) -> list[Section]:
    """Return one rank's owners, largest objects, growing lines and phases."""
    on_rank = f"on rank {rank['rank']}"
    sections = []
    if rank["fullest"]:
        sections.append(_owners_section(rank))
        for moment, census in _censuses(rank).items():
            title = f"Largest objects {on_rank} {moment} ({census['owners']['vecs']['basis']})"
            sections.append(objects_section(title, census["objects"]))
    rows = [
        [format_size(line["bytes"], signed=True), where(line), line["source"]]
        for line in rank["growth"]
        if line["bytes"] >= NOTICEABLE
    ]
    title = f"Lines that raised the peak {on_rank} (estimated by sampling)"
    sections.append(Section(title, ["growth>", "line", "source"], rows))
    rows = [
        [
            phase["name"] + ("" if phase["finished"] else " (unfinished)"),
            str(phase["runs"]),
            format_size(phase["change"], signed=True),
            format_size(phase["peak_rss"]),
            phase["basis"],
        ]
        for phase in sorted(rank["phases"], key=lambda phase: phase["start"])
    ]
    sections.append(
        Section(f"Phases {on_rank}", ["phase", "runs>", "change>", "peak>", "basis"], rows)
    )
    return [section for section in sections if section.rows]


def function_sections(report: Report) -> list[Section]:
    """Return one listing per profiled function, merged over the ranks."""
    headings = ["line>", "RSS min>", "max>", "rank>", "change min>", "max>", "rank>", "runs>", ""]
    sections = []
    for function in report["functions"]:
        title = (
            f"{function['name']} in {os.path.basename(function['file'])}, line by line (measured)"
        )
        section = Section(
            title, headings, notes=["In MiB. RSS is the highest on or after the line."]
        )
        for line in function["lines"]:
            cells = [""] * 7
            if "rss" in line:
                cells = [
                    *_spread(line["rss"], ""),
                    *_spread(line["change"], "+"),
                    str(line["runs"]),
                ]
            section.rows.append([str(line["line"]), *cells, line["source"]])
        sections.append(section)
    return sections


def _spread(figure: dict[str, int], sign: str) -> list[str]:
    sizes = [f"{figure[end] / 2**20:{sign}z.1f}" for end in ("min", "max")]
    return [*sizes, str(figure["max_rank"])]


def owned(rank: Rank) -> dict[str, int | None]:
    """Return each owner's bytes at the rank's fullest, without owners that a later release adds."""
    census = rank["fullest"]
    return {name: census["owners"][name]["bytes"] for name in OWNERS} if census else {}


def job_title(report: Report) -> str:
    return f"{' '.join(report['command'])} on {_count(len(report['ranks']), 'rank')}"
