"""Which series of levels count as steady growth, and which rises a fall undoes."""

import math
import random

import pytest

from petsctorch.memory import growth_sections
from petsctorch.memory.growth import growth_of_node, growth_of_rank
from petsctorch.memory.rises import Rises
from petsctorch.memory.trend import Level, steady_growth

MIB = 2**20


def levels_of(*stages, seed, mapped=None):
    """Sample stages of (seconds, MiB at a share of the stage) at uneven times, with temporaries."""
    draw, levels, start = random.Random(seed), [], 0.0
    for stage, (seconds, size) in enumerate(stages):
        for now in sorted(draw.uniform(0, seconds) for _ in range(int(20 * seconds))):
            rss = round((size(now / seconds) + draw.choice([0, 0, 30, 70])) * MIB)
            taken = rss if mapped is None else mapped
            site = 10 * stage + draw.randrange(3)
            levels.append(Level(start + now, start + now, site, rss, taken, taken, 100 * MIB))
        start += seconds
    return levels


SPIKE = (2, lambda _: 380)
LEAK = (10, lambda share: 200 * share)


@pytest.mark.parametrize(
    ("stages", "rate"),
    [
        ([SPIKE, LEAK], 20),
        ([LEAK, (3, lambda _: 0)], 20),
        ([(30, lambda _: 50), LEAK], 20),
        ([(10, lambda share: 20 * (10 * share // 1))], 20),
        ([(40, lambda share: 400 * max(0, share - 0.7))], 10),
        ([(20, lambda share: 300 * min(1, 10 * share) + 100 * share)], 5),
        ([(20, lambda share: 200 * share + 40 * (20 * share % 1))], 10),
        ([(10, lambda share: 250 * (min(share, 0.4) + max(0, share - 0.6)))], 20),
    ],
    ids=[
        "below a spike",
        "then freed",
        "after set-up",
        "in steps",
        "late",
        "warmed up",
        "on a saw",
        "stalled",
    ],
)
def test_a_leak_is_found_with_its_rate(stages, rate):
    for seed in range(10):
        trend = steady_growth(levels_of(*stages, seed=seed))
        assert trend.measure == "rss" and trend.rate / MIB == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize(
    "stages",
    [
        [SPIKE, (10, lambda _: 10)],
        [(10, lambda share: 200 * min(share, 0.3))],
        [(10, lambda share: 200 * min(share, 0.7))],
        [(10, lambda share: 200 * (1 - math.exp(-8 * share)))],
        [(10, lambda share: 200 * (share > 0.6))],
        [(10, lambda share: 200 * (2 * share % 1))],
        [(10, lambda share: 200 * (3.9 * share % 1))],
        [(10, lambda share: 100 * (1 - math.cos(5 * math.pi * share)))],
        [(10, lambda share: 100 * ((share > 0.3) + (share > 0.7)))],
        [LEAK, (15, lambda _: 200)],
        [(1, lambda _, size=size: size) for size in range(0, 500, 50)],
    ],
    ids=[
        *("flat", "warm-up", "long warm-up", "saturation", "one step", "two teeth", "saw"),
        *("waves", "two steps", "set-up in a loop", "line after line"),
    ],
)
def test_other_shapes_raise_no_alarm(stages):
    assert not any(steady_growth(levels_of(*stages, seed=seed)) for seed in range(10))


def test_filling_an_array_made_earlier_is_no_leak_but_reusing_freed_heap_is():
    assert steady_growth(levels_of(LEAK, seed=0, mapped=500 * MIB)) is None
    hidden = [level._replace(rss=0, mapped=0) for level in levels_of(LEAK, seed=0)]
    assert steady_growth(hidden).measure == "allocated"


def rank_with(levels, *traces):
    """Return a report's rank, given the MiB a second that each trace saw at each line."""
    kept = [
        [{"place": ["sim.py", line], "phase": None, "bytes": n * MIB} for line, n in trace.items()]
        for trace in traces
    ]
    kinds = {
        "level": [level._asdict() for level in levels],
        "kept": [{"seconds": 9, "span": 1, "lines": lines} for lines in kept],
        "census": [],
    }
    growth = growth_of_rank(kinds, lambda place: {"file": place[0], "line": place[1], "source": ""})
    return {"rank": 0, "steady_growth": growth, "node_memory": 2**34, "counted_elsewhere": 0}


@pytest.mark.parametrize(
    ("traces", "rates", "is_named"),
    [
        ([{1: 0.01}], {}, False),
        ([{1: 4}], {1: 4}, False),
        ([{1: 4}, {1: 3, 2: 12}], {1: 4, 2: 16}, True),
    ],
    ids=["a small list", "a part", "all at last"],
)
def test_lines_share_the_rate_only_if_they_add_up_to_it(traces, rates, is_named):
    rank = rank_with(levels_of(LEAK, seed=0), *traces)
    lines = {line["line"]: line["rate"] / MIB for line in rank["steady_growth"]["lines"]}
    assert lines == pytest.approx(rates, rel=0.1)
    (headline,) = growth_sections.headlines({"ranks": [rank], "nodes": []})
    assert ("most of all at sim.py" in headline) == is_named


def test_memory_that_is_never_written_fills_no_node():
    levels = levels_of(LEAK, seed=0)
    rank = rank_with([level._replace(rss=level.rss // 5) for level in levels], {1: 16, 2: 4})
    assert rank["steady_growth"]["lines"][0]["rate"] / MIB == pytest.approx(16, rel=0.1)
    assert growth_of_node([rank])["growth_rate"] / MIB == pytest.approx(4, rel=0.1)
    assert "allocated bytes" in growth_sections.rank_sections(rank)[0].notes[0]
    rank = rank_with([level._replace(rss=0) for level in levels])
    assert rank["steady_growth"]["measure"] == "mapped"
    assert growth_of_node([rank])["seconds_until_full"] is None


def test_a_fall_undoes_what_was_released_or_else_the_rise_of_its_size():
    rises = Rises()
    rises.add("first value", 10**6, 0)
    for step in range(10):
        temporary = rises.add("temporary", 800, step)
        rises.add("kept", 800, step)
        rises.add("solver", 5000, step)
        rises.add("logged", 30, step)
        rises.undo(800, [temporary])
        rises.undo(5000, [])
    rises.add("temporary", 800, 10)
    assert rises.kept(before=4.5e-9) == {"kept": 5 * 800, "logged": 5 * 30}
