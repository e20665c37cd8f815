"""A report's account of steady growth, as JSON values: its rate, its sources and its end."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from petsctorch.memory.census import kind_of
from petsctorch.memory.journal import Record
from petsctorch.memory.trend import Level, Trend, steady_growth

_MOST_SOURCES = 8
_LEAST_SHARE = 0.02
# A trace sees a whole number of steps, and slows them.
_ERROR_OF_TRACE = 2


def accounts_for(traced: float, expected: float) -> bool:
    """Say whether a trace has seen the growth, and not just a small list that grows beside it."""
    return traced > expected / _ERROR_OF_TRACE


def growth_of_rank(
    kinds: dict[str, list[Record]], describe: Callable[[Any], Any]
) -> dict[str, Any] | None:
    """Return the steady growth in a rank's records, given by kind. `describe` explains a line."""
    levels = [Level(*(record[name] for name in Level._fields)) for record in kinds["level"]]
    if (trend := steady_growth(levels)) is None:
        return None
    traces = _telling_traces(kinds["kept"], trend)
    lines: Counter[tuple[str, int]] = Counter()
    phases: Counter[str | None] = Counter()
    for line in (line for trace in traces for line in trace["lines"]):
        lines[tuple(line["place"])] += line["bytes"]
        phases[line["phase"]] += line["bytes"]
    # A trace cannot tell which lines' memory is written to, which matters if most is not.
    rate = trend.allocated if trend.allocated > 2 * trend.rate else trend.rate
    # The sampled rate is the better one, but only lines that add up to it may share it out.
    expected = rate * sum(trace.get("span", 0) for trace in traces)
    whole = lines.total() if accounts_for(lines.total(), expected) else expected

    def rates(sizes: Counter[Any]) -> list[tuple[Any, int]]:
        shares = [(key, n / whole) for key, n in sizes.most_common(_MOST_SOURCES)]
        return [(key, round(share * rate)) for key, share in shares if share > _LEAST_SHARE]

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


def _telling_traces(traces: list[Record], trend: Trend) -> list[Record]:
    """Return the traces of the growth; if some have seen where it comes from, only those."""

    def has_seen_it(trace: Record) -> bool:
        traced = sum(line["bytes"] for line in trace["lines"])
        return accounts_for(traced, trend.rate * trace.get("span", 0))

    traces = [trace for trace in traces if trace["seconds"] > trend.first.seconds]
    return list(filter(has_seen_it, traces)) or traces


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
    growths = filter(None, (rank["steady_growth"] for rank in ranks))
    rate = sum(growth["rate"] for growth in growths if growth["measure"] != "mapped")
    in_use = sum(
        ((rank["steady_growth"] or rank)["rss"] or 0) - (rank["counted_elsewhere"] or 0)
        for rank in ranks
    )
    seconds = max(0, memory - in_use) / rate if memory and rate else None
    return {"memory": memory, "growth_rate": rate or None, "seconds_until_full": seconds}
