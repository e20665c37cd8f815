"""A report's account of steady growth, as JSON values: its rate, its sources and its end."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from petsctorch.memory.census import kind_of
from petsctorch.memory.journal import Record
from petsctorch.memory.trend import Level, Trend, steady_growth

_MOST_SOURCES = 8
_LEAST_SHARE = 0.02


def growth_of_rank(
    kinds: dict[str, list[Record]], describe: Callable[[Any], Any]
) -> dict[str, Any] | None:
    """Return the steady growth in a rank's records, given by kind. `describe` explains a line."""
    levels = [Level(*(record[name] for name in Level._fields)) for record in kinds["level"]]
    if (trend := steady_growth(levels)) is None:
        return None
    lines: Counter[tuple[str, int]] = Counter()
    phases: Counter[str | None] = Counter()
    for trace in kinds["kept"]:
        if trace["seconds"] > trend.first.seconds:
            for line in trace["lines"]:
                lines[tuple(line["place"])] += line["bytes"]
                phases[line["phase"]] += line["bytes"]

    def rates(sizes: Counter[Any]) -> list[tuple[Any, int]]:
        shares = [(key, n / sizes.total()) for key, n in sizes.most_common(_MOST_SOURCES)]
        return [(key, round(share * trend.rate)) for key, share in shares if share > _LEAST_SHARE]

    censuses = _censuses_across(kinds["census"], trend)
    return {
        "measure": trend.measure,
        "start": trend.first.seconds,
        "end": trend.last.seconds,
        "rate": round(trend.rate),
        "bytes": round(trend.rate * (trend.last.worked - trend.first.worked)),
        "rss": trend.last.rss + trend.last.set_apart,
        "lines": [describe(place) | {"rate": rate} for place, rate in rates(lines)],
        "phases": [{"name": name, "rate": rate} for name, rate in rates(phases)],
        "objects": _piled_up(*censuses) if censuses else [],
        "censuses": [census["seconds"] for census in censuses],
    }


def _censuses_across(censuses: list[Record], trend: Trend) -> list[Record]:
    """Return the two censuses that span the most of the growth, or none."""
    since = [census for census in censuses if census["seconds"] >= trend.first.seconds]
    within = [census for census in since if census["seconds"] <= trend.last.seconds]
    # By the next one, a function's return may have freed it all.
    late = max(since[max(0, len(within) - 1) : len(within) + 1], key=_held, default=None)
    return [since[0], late] if late and late is not since[0] else []


def _held(census: Record) -> int:
    return sum(one["bytes"] for one in census["objects"])


def _piled_up(early: Record, late: Record) -> list[dict[str, Any]]:
    """Return the objects that have grown in number or size. A temporary is in one census only."""

    def totals(census: Record, figure: str) -> Counter[tuple[str, str]]:
        found: Counter[tuple[str, str]] = Counter()
        for one in census["objects"]:
            found[one["variable"], kind_of(one["description"])] += one[figure]
        return found

    before, counts = totals(early, "bytes"), totals(late, "count") - totals(early, "count")
    descriptions = {
        (one["variable"], kind_of(one["description"])): one["description"]
        for one in reversed(late["objects"])
    }
    return [
        {"variable": key[0], "description": descriptions[key], "count": counts[key], "bytes": grown}
        for key, grown in (totals(late, "bytes") - before).most_common()
        if key in before or counts[key] > 2
    ]


def growth_of_node(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a node's memory, and how soon its ranks would fill it if they grew on."""
    memory = ranks[0]["node_memory"]
    rate = sum(rank["steady_growth"]["rate"] for rank in ranks if rank["steady_growth"])
    in_use = sum(
        ((rank["steady_growth"] or rank)["rss"] or 0) - (rank["counted_elsewhere"] or 0)
        for rank in ranks
    )
    seconds = max(0, memory - in_use) / rate if memory and rate else None
    return {"memory": memory, "growth_rate": rate or None, "seconds_until_full": seconds}
