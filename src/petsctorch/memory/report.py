"""Build a report, as JSON values, from the ranks' journals."""

import itertools
import linecache
import os
import signal
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from petsctorch.memory.growth import growth_of_node, growth_of_rank
from petsctorch.memory.journal import VERSION, Record, read_journal
from petsctorch.memory.monitor import SAMPLE_SECONDS

Report = dict[str, Any]

FORMAT = "petsctorch memory report"
NOT_WATCHED = "This run was recorded in format 1, which does not show steady growth."
_OTHER_THREADS = (
    "other threads ran too: memory that they keep is charged to the main thread's lines"
)
FIGURES = {
    "peak_rss": "peak RSS",
    "rss": "RSS",
    "pss": "PSS",
    "uss": "USS",
    "live_heap": "live heap",
    "gpu_allocated": "GPU allocated",
    "gpu_reserved": "GPU reserved",
}
_TIMELINE_POINTS = 200
_GROWTH_LINES = 8
# A record that claims more than these is taken for a damaged one.
_MOST_ABSENT_RANKS = 100_000
_LONGEST_FUNCTION = 100_000


def build_report(journals: list[list[Record]], command: list[str]) -> Report:
    """Return the report for a job, given each rank's records in order of rank."""
    ranks = [_rank(number, records) for number, records in enumerate(journals)]
    peaks = {rank["rank"]: rank["peak_rss"] for rank in ranks if rank["peak_rss"]}
    worst = max(peaks, key=peaks.__getitem__, default=0)
    return {
        "format": FORMAT,
        "version": VERSION,
        "command": command,
        "peak_rss": peaks.get(worst),
        "worst_rank": worst,
        "imbalance": peaks[worst] / statistics.mean(peaks.values()) if peaks else None,
        "ranks": ranks,
        "nodes": _nodes(ranks),
        "functions": _functions(journals),
        "notes": _notes(journals, ranks),
    }


def _notes(journals: list[list[Record]], ranks: list[dict[str, Any]]) -> list[str]:
    """Return each remark once. That a function never ran is true only if all ranks say so."""
    notes: list[str] = []
    votes: Counter[str] = Counter()
    for records, rank in zip(journals, ranks, strict=True):
        for record in records:
            if record["kind"] == "census":
                notes += record.get("notes", [])
            elif record["kind"] == "kept" and record.get("threads") and rank["steady_growth"]:
                notes.append(_OTHER_THREADS)
            elif record["kind"] == "note":
                votes[record["text"]] += 1
                if not record.get("if_on_all_ranks") or votes[record["text"]] == len(journals):
                    notes.append(record["text"])
    return list(dict.fromkeys(notes))


def report_from_folder(folder: Path) -> Report:
    """Build the report of the latest job that kept its records in `folder`."""
    journals = [read_journal(path) for path in folder.glob("rank-*.jsonl")]
    started = [records for records in journals if records and records[0]["kind"] == "start"]
    if not started:
        raise ValueError(f"{folder} holds no records of petsctorch memory")
    for records in started:
        require_version(records[0].get("version"), folder)
    try:
        latest = max((records[0] for records in started), key=lambda start: start["started"])
        by_rank = {r[0]["rank"]: r for r in started if r[0]["job"] == latest["job"]}
        size = max(latest["size"], max(by_rank) + 1)
        if size - len(by_rank) > _MOST_ABSENT_RANKS:
            raise ValueError(f"they are those of {len(by_rank):,} of {size:,} ranks")
        report = build_report([by_rank.get(rank, []) for rank in range(size)], latest["command"])
        report["notes"] += [NOT_WATCHED] * (latest["version"] == 1)
        return report
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"one lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{folder}: the records are damaged ({cause})") from None


def require_version(version: object, path: Path) -> None:
    """Refuse a report, or records, in a format that a later release has introduced."""
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r:.20}; this petsctorch reads 1 to {VERSION}"
        )


def _status(kinds: dict[str, list[Record]]) -> tuple[str, int | None]:
    # What the script itself said comes first: a signal after that is the launcher tidying up.
    codes = [record["code"] for record in kinds["end"] + kinds["exit"]]
    if not codes or kinds["abandoned"]:
        return ("unfinished" if kinds["start"] else "no record"), None
    if codes[0] < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"killed by {names.get(-codes[0], -codes[0])}", codes[0]
    return ("failed" if codes[0] else "finished"), codes[0]


def _place(place: list[Any] | None) -> dict[str, Any] | None:
    if not place:
        return None
    return {"file": place[0], "line": place[1], "source": _source(*place).strip()}


def _source(path: str, line: int) -> str:
    return linecache.getline(path, line).rstrip() if os.path.isfile(path) else ""


def _figures(
    records: list[Record], kinds: dict[str, list[Record]], sized: list[Record]
) -> dict[str, Any]:
    figures: dict[str, Any] = dict.fromkeys(FIGURES)
    basis = dict.fromkeys(FIGURES, "missing")
    if sized:
        peaks = [record.get("peak_rss") or 0 for record in records] + [r["rss"] for r in sized]
        figures |= {"rss": sized[-1]["rss"], "peak_rss": max(peaks)}
        basis |= dict.fromkeys(("rss", "peak_rss"), "measured")
    for record in kinds["census"][-1:] + kinds["shares"][-1:]:
        # A rank cut short has outgrown these slower probes, and what it added is its own memory.
        since = figures["rss"] - record["rss"]
        stale = abs(since) > 0.02 * record["rss"]
        for name in FIGURES.keys() - {"rss", "peak_rss"}:
            if record.get(name) is not None:
                figures[name] = max(0, record[name] + since * (stale and "gpu" not in name))
                basis[name] = "estimated" if stale else "measured"
    return figures | {"basis": basis}


def _rank(number: int, records: list[Record]) -> dict[str, Any]:
    kinds: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        kinds[record["kind"]].append(record)
    ended = kinds["end"][0]["seconds"] if kinds["end"] else None
    # What a rank frees while the interpreter shuts down says nothing about the script.
    sized = [
        record
        for record in records
        if record.get("rss") and record["kind"] in ("sample", "census", "shares", "phase")
    ]
    if ended is not None and kinds["census"]:
        # Nor does what the last census hands back to the system.
        final = kinds["census"][-1]
        sized = [r for r in sized if r["seconds"] < final.get("began", final["seconds"])] + [final]
    elif sized and kinds["exit"]:
        # A rank that set a new peak after its last sample died on the way up.
        known = max(record.get("peak_rss") or record["rss"] for record in sized)
        if (last := kinds["exit"][0])["peak_rss"] > 1.01 * known:
            sized.append(last | {"rss": last["peak_rss"]})
    figures = _figures(records, kinds, sized)
    status, code = _status(kinds)

    growth: Counter[tuple[str, int]] = Counter()
    for record in kinds["at"]:
        if record["place"] and record["grew"]:
            growth[tuple(record["place"])] += record["grew"]
    places = [record["place"] for record in kinds["at"] if record["place"]]
    seconds = records[-1]["seconds"] if records else 0.0
    phases = _phases(kinds["phase"], sized, seconds, figures["peak_rss"])
    unfinished = [phase for phase in phases if not phase["finished"]]
    shares = kinds["shares"][-1] if kinds["shares"] else {}
    costs = [record["cost"] for record in kinds["end"] + kinds["exit"] + kinds["kept"]]
    start = kinds["start"][0] if kinds["start"] else {"host": None}
    return {
        "rank": number,
        "host": start["host"],
        "node_memory": start.get("node_memory"),
        "started": start.get("started"),
        "status": status,
        "exit_code": code,
        "seconds": seconds,
        "sampling_seconds": sum(costs) if costs else None,
        **figures,
        "counted_elsewhere": shares["rss"] - shares["pss"] if shares.get("pss") else None,
        "last_phase": (unfinished or phases)[-1]["name"] if phases else None,
        "last_line": _place(places[-1] if places else None),
        "fullest": _census(_fullest(kinds["census"])),
        "last": _census(kinds["census"][-1] if kinds["census"] else None),
        "dmdas_made": kinds["census"][-1]["dmdas"]["made"] if kinds["census"] else None,
        "phases": phases,
        "growth": [
            (_place(list(place)) or {}) | {"bytes": nbytes}
            for place, nbytes in growth.most_common(_GROWTH_LINES)
        ],
        "steady_growth": growth_of_rank(kinds, _place),
        "timeline": _timeline(sized),
    }


def _fullest(censuses: list[Record]) -> Record | None:
    repeated = {n - 1 for n, census in enumerate(censuses) if census.get("again")}
    censuses = [census for n, census in enumerate(censuses) if n not in repeated]
    return max(reversed(censuses), key=lambda census: census["rss"], default=None)


def _census(record: Record | None) -> dict[str, Any] | None:
    if record is None:
        return None
    imports, rest = (record["owners"][name]["bytes"] for name in ("imports", "unexplained"))
    growth = None if imports is None else record["rss"] - imports
    return {
        **{name: record[name] for name in ("seconds", "rss", "owners", "objects")},
        "dmdas": {name: count for name, count in record["dmdas"].items() if name != "made"},
        "line": _place(record.get("place")),
        "explained": max(0.0, 1 - abs(rest) / growth) if growth and growth > 0 else None,
    }


def _phases(
    marks: list[Record], sized: list[Record], seconds: float, peak: int | None
) -> list[dict[str, Any]]:
    """Return one entry per name, in the order of the latest entry into each."""
    latest = {mark["name"]: mark for mark in marks}
    phases = []
    for name, mark in sorted(latest.items(), key=lambda item: item[1]["entered"]):
        phase = {key: mark[key] for key in ("name", "runs", "start", "change", "finished")}
        highest, exact = mark["highest"], mark["exact"]
        if not mark["finished"]:
            phase["change"] += sized[-1]["rss"] - mark["rss"]
            if peak and peak > mark["peak_rss"]:
                highest, exact = peak, True
        end = mark["seconds"] if mark["finished"] else seconds
        within = [r["rss"] for r in sized if mark["entered"] <= r["seconds"] <= end]
        phases.append(
            phase
            | {"name": name, "end": end, "peak_rss": max([highest, *within])}
            | {"basis": "measured" if exact else "estimated"}
        )
    return phases


def _timeline(sized: list[Record]) -> list[list[float]]:
    """Return [seconds, RSS] pairs, with the spikes that only the high-water mark saw."""
    points: list[list[float]] = []
    peak = 0
    for record in sized:
        # A level is not recorded again while it holds.
        if points and (held := round(record["seconds"] - SAMPLE_SECONDS, 4)) > points[-1][0] + 0.1:
            points.append([held, points[-1][1]])
        if (record.get("peak_rss") or 0) > 1.01 * max(peak, record["rss"]):
            points.append([record["seconds"], peak := record["peak_rss"]])
        peak = max(peak, record["rss"])
        points.append([record["seconds"], record["rss"]])
    if len(points) <= _TIMELINE_POINTS:
        return points
    width = 2 * points[-1][0] / _TIMELINE_POINTS
    kept = []
    for _, within in itertools.groupby(points, key=lambda point: point[0] // width):
        group = list(within)
        sizes = [rss for _, rss in group]
        kept += [group[at] for at in sorted({sizes.index(min(sizes)), sizes.index(max(sizes))})]
    return [*kept, points[-1]]


def _nodes(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_host = defaultdict(list)
    for rank in ranks:
        if rank["host"] is not None:
            by_host[rank["host"]].append(rank)

    def total(members: list[dict[str, Any]], name: str) -> int | None:
        values = [rank[name] for rank in members]
        return None if None in values else sum(values)

    nodes = []
    for host, members in by_host.items():
        peaks, repeated = total(members, "peak_rss"), total(members, "counted_elsewhere")
        nodes.append(
            {"host": host, "ranks": len(members)}
            | {name: total(members, name) for name in ("rss", "pss", "uss")}
            | {"peak": None if peaks is None or repeated is None else peaks - repeated}
            | growth_of_node(members)
        )
    return nodes


def _spread(by_rank: dict[int, int]) -> dict[str, int]:
    highest = max(by_rank, key=by_rank.__getitem__)
    return {"min": min(by_rank.values()), "max": by_rank[highest], "max_rank": highest}


def _functions(journals: list[list[Record]]) -> list[dict[str, Any]]:
    """Merge the ranks' line profiles."""
    merged: dict[Any, dict[int, dict[int, Record]]] = defaultdict(lambda: defaultdict(dict))
    for rank, records in enumerate(journals):
        for record in records:
            if record["kind"] == "line":
                merged[tuple(record["function"])][record["line"]][rank] = record
    functions = []
    for (path, first, name), lines in sorted(merged.items()):
        if max(lines) - first > _LONGEST_FUNCTION:
            raise ValueError(f"{name} cannot reach from line {first} to line {max(lines)}")
        listing = []
        for number in range(first, max(lines) + 1):
            row: dict[str, Any] = {"line": number, "source": _source(path, number)}
            if by_rank := lines.get(number):
                row["ranks"] = len(by_rank)
                row["runs"] = max(record["runs"] for record in by_rank.values())
                for figure in ("rss", "change"):
                    row[figure] = _spread({n: record[figure] for n, record in by_rank.items()})
            listing.append(row)
        functions.append({"name": name, "file": path, "lines": listing})
    return functions
