"""Read a report that an earlier run left, and check it against the current layout."""

import json
from pathlib import Path
from typing import Any

from petsctorch.memory.census import OWNERS
from petsctorch.memory.report import (
    FIGURES,
    FORMAT,
    NOT_WATCHED,
    Report,
    report_from_folder,
    require_version,
)

_LARGEST_REPORT = 1 << 30
_CHUNK_BYTES = 1 << 20

# A dictionary gives the keys that must be there, a list what each item is, and a tuple (X, None)
# allows null. A range gives the bounds of an integer, and `float` any number that is not negative.
_COUNT, _CHANGE = range(1 << 63), range(-1 << 63, 1 << 63)
_PLACE = {"file": str, "line": _COUNT, "source": str}
_SPREAD = {"min": _CHANGE, "max": _CHANGE, "max_rank": _COUNT}
_LINE_THAT_RAN = {"ranks": _COUNT, "runs": _COUNT, "rss": _SPREAD, "change": _SPREAD}
_OBJECT = {"variable": str, "description": str, "count": _COUNT, "bytes": _COUNT}
_CENSUS = {
    "seconds": float,
    "rss": _COUNT,
    "line": (_PLACE, None),
    "explained": (float, None),
    "owners": {name: {"bytes": (_CHANGE, None), "basis": str} for name in OWNERS},
    "objects": [_OBJECT],
    "dmdas": dict.fromkeys(("alive", "distinct", "pool_saving"), _COUNT),
}
_PHASE = {
    "name": str,
    "runs": _COUNT,
    "start": float,
    "end": float,
    "finished": bool,
    "change": _CHANGE,
    "peak_rss": _COUNT,
    "basis": str,
}
_STEADY_GROWTH = {
    "measure": str,
    **dict.fromkeys(("start", "end"), float),
    **dict.fromkeys(("rate", "bytes", "rss"), _COUNT),
    "lines": [_PLACE | {"rate": _COUNT}],
    "phases": [{"name": (str, None), "rate": _COUNT}],
    "objects": [_OBJECT],
    "censuses": [float],
}
_RANK = {
    "rank": _COUNT,
    "host": (str, None),
    "node_memory": (_COUNT, None),
    "started": (float, None),
    "status": str,
    "exit_code": (_CHANGE, None),
    "seconds": float,
    "sampling_seconds": (float, None),
    **dict.fromkeys((*FIGURES, "dmdas_made"), (_COUNT, None)),
    "counted_elsewhere": (_CHANGE, None),
    "basis": dict.fromkeys(FIGURES, str),
    "last_phase": (str, None),
    "last_line": (_PLACE, None),
    "fullest": (_CENSUS, None),
    "last": (_CENSUS, None),
    "phases": [_PHASE],
    "growth": [_PLACE | {"bytes": _COUNT}],
    "steady_growth": (_STEADY_GROWTH, None),
    "timeline": [[float]],
}
_NODE = {
    "host": str,
    "ranks": _COUNT,
    **dict.fromkeys(("rss", "pss", "uss", "peak"), (_CHANGE, None)),
    **dict.fromkeys(("memory", "growth_rate"), (_COUNT, None)),
    "seconds_until_full": (float, None),
}
_NEW_IN_VERSION_2 = {
    "ranks": ("node_memory", "started", "steady_growth"),
    "nodes": ("memory", "growth_rate", "seconds_until_full"),
}
_REPORT = {
    "command": [str],
    "notes": [str],
    "peak_rss": (_COUNT, None),
    "worst_rank": _COUNT,
    "imbalance": (float, None),
    "ranks": [_RANK],
    "nodes": [_NODE],
    "functions": [{"name": str, "file": str, "lines": [{"line": _COUNT, "source": str}]}],
}


def load_report(path: Path) -> Report:
    """Read a saved report, or build one from a folder of records."""
    report = report_from_folder(path) if path.is_dir() else _read_json(path)
    try:
        if report["version"] == 1:
            _migrate_from_1(report)
        _check(report, _REPORT, "")
        _check_relations(report)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return report


def _read_json(path: Path) -> Report:
    content = bytearray()
    with open(path, "rb") as file:
        # A pipe has no size to ask for.
        while chunk := file.read(_CHUNK_BYTES):
            content += chunk
            if max(len(content), path.stat().st_size) > _LARGEST_REPORT:
                raise ValueError(f"{path} is over 1 GiB, the limit for a report")
    try:
        report = json.loads(content)
    except (ValueError, RecursionError) as error:
        hint = "; for a job's records, give their folder" * (path.suffix == ".jsonl")
        raise ValueError(f"{path} is truncated, or is not JSON ({error}){hint}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report from petsctorch memory --json")
    require_version(report.get("version"), path)
    return report


def _migrate_from_1(report: Report) -> None:
    _check(report, {"notes": [str], "ranks": [{}], "nodes": [{}]}, "")
    for part, keys in _NEW_IN_VERSION_2.items():
        for entry in report[part]:
            entry.update(dict.fromkeys(keys))
    report["notes"].append(NOT_WATCHED)
    report["version"] = 2


def _check(value: Any, layout: Any, place: str) -> None:
    if isinstance(layout, tuple):
        if value is not None:
            _check(value, layout[0], place)
    elif not _is_of_kind(value, layout):
        raise ValueError(f"{place.lstrip('.')} cannot be {json.dumps(value)[:40]}")
    elif isinstance(layout, dict):
        for key, part in layout.items():
            if key not in value:
                raise ValueError(f"{f'{place}.{key}'.lstrip('.')} is missing")
            _check(value[key], part, f"{place}.{key}")
    elif isinstance(layout, list):
        for position, item in enumerate(value):
            _check(item, layout[0], f"{place}[{position}]")


def _is_of_kind(value: Any, layout: Any) -> bool:
    if layout is float:
        return type(value) in (int, float) and 0 <= value < _COUNT.stop
    if isinstance(layout, range):
        return type(value) is int and value in layout
    return type(value) is (layout if isinstance(layout, type) else type(layout))


def _check_relations(report: Report) -> None:
    ranks = report["ranks"]
    if report["worst_rank"] >= len(ranks):
        raise ValueError(f"worst_rank is {report['worst_rank']}, but it has {len(ranks)} ranks")
    # `--limit` goes by this figure.
    if (report["peak_rss"] or 0) != max(rank["peak_rss"] or 0 for rank in ranks):
        raise ValueError(f"peak_rss is {report['peak_rss']}, which is not the ranks' highest")
    if report["peak_rss"]:
        _check(report, {"imbalance": float}, "")
    for position, rank in enumerate(ranks):
        if rank["fullest"]:
            _check(rank, {"last": _CENSUS, "peak_rss": _COUNT}, f"ranks[{position}]")
        if rank["steady_growth"] and len(rank["steady_growth"]["censuses"]) not in (0, 2):
            raise ValueError(f"ranks[{position}].steady_growth.censuses is not a pair")
        if any(len(point) != 2 for point in rank["timeline"]):
            raise ValueError(f"ranks[{position}].timeline does not consist of pairs")
    for position, function in enumerate(report["functions"]):
        lines = [line for line in function["lines"] if "rss" in line]
        _check(lines, [_LINE_THAT_RAN], f"functions[{position}].lines that ran")
