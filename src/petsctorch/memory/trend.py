"""Decide from a rank's sampled levels whether its memory grows steadily.

A leak raises the floor under the temporaries for as long as its loop runs. Warming up stops while
the loop goes on, and oscillation comes back to its floor.
"""

import bisect
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_PARTS = 5
_FEWEST_LEVELS = 2 * _PARTS
# A leak may begin late in its loop.
_LAST_SHARES_OF_LOOP = (1, 0.7, 0.5, 0.25)
# The end of a loop may already be tidying up.
_SHARE_LEFT_OUT = 0.04
_LEAST_SHARE_OF_RUN = 0.05
_LEAST_GROWTH, _LEAST_SHARE_OF_RSS = 4 << 20, 0.01
# Against the mean rise from one part to the next.
_SLOWEST_RISE, _FASTEST_RISE = 0.3, 2.5
_UNWRITTEN_SHARE = 0.8


class Level(NamedTuple):
    """The lowest sizes since the last level, without what imports and compiling have taken."""

    seconds: float
    worked: float  # The seconds without those of imports, compiling and tracing.
    site: int  # A checksum of the user's lines on the stack.
    rss: int
    mapped: int
    allocated: int
    set_apart: int  # The RSS that imports and compiling have taken.


class Trend(NamedTuple):
    """A steady rise of `measure`, which is "rss", "allocated" or "mapped", in bytes a second."""

    measure: str
    rate: float
    first: Level
    last: Level
    allocated: float  # The rate of the allocated bytes, written to or not; 0 if it is uneven.


def steady_growth(levels: Sequence[Level]) -> Trend | None:
    """Return the growth of the last loop that grew to its end, unless the run went on for longer.

    What a loop builds for the rest of the run is set-up.
    """
    for loop in reversed(_loops(levels)):
        length = loop[-1].worked - loop[0].worked
        if length < max(levels[-1].worked - loop[-1].worked, _LEAST_SHARE_OF_RUN * loop[-1].worked):
            continue
        loop = loop[: -1 - int(_SHARE_LEFT_OUT * len(loop))]
        if len(loop) < _FEWEST_LEVELS:
            continue
        for share in _LAST_SHARES_OF_LOOP:
            if trend := _trend(loop, share):
                return trend
    return None


def _loops(levels: Sequence[Level]) -> list[Sequence[Level]]:
    """Cut the run wherever no line seen before is seen again."""
    last_seen = {level.site: position for position, level in enumerate(levels)}
    loops, start, end = [], 0, 0
    for position, level in enumerate(levels):
        end = max(end, last_seen[level.site])
        if position == end:
            loops.append(levels[start : end + 1])
            start = end + 1
    return loops


def _floors(levels: Sequence[Level], measure: str, parts: int = _PARTS) -> list[int]:
    """Return the lowest level in each of some equal spans of time, leaving out empty spans."""
    times = [level.worked for level in levels]
    width = (times[-1] - times[0]) / parts
    cuts = [bisect.bisect_left(times, times[0] + part * width) for part in range(parts)]
    spans = (levels[start:stop] for start, stop in itertools.pairwise([*cuts, len(levels)]))
    return [min(getattr(level, measure) for level in span) for span in spans if span]


def _trend(loop: Sequence[Level], share: float) -> Trend | None:
    span = share * (loop[-1].worked - loop[0].worked)
    levels = [level for level in loop if loop[-1].worked - level.worked <= span]
    if len(levels) < _FEWEST_LEVELS:
        return None
    earlier, parts = loop[: -len(levels)], round(_PARTS * (1 - share) / share)

    def rate(measure: str) -> float:
        before = _floors(earlier, measure, parts) if earlier and parts else []
        return _steady_rate(levels, measure, max(before, default=None))

    allocated, rss = rate("allocated"), rate("rss")
    # Writing to an array made earlier raises RSS too, but cannot go on.
    if rss and (taken := max(allocated, rate("mapped"))):
        return Trend("rss", min(rss, taken), levels[0], levels[-1], allocated)
    # While malloc reuses what a spike has freed, only the allocated bytes rise.
    if not allocated:
        return None
    floors = {measure: _floors(levels, measure) for measure in ("rss", "mapped", "allocated")}
    grown = {measure: lowest[-1] - lowest[0] for measure, lowest in floors.items()}
    is_unwritten = grown["mapped"] - grown["rss"] > _UNWRITTEN_SHARE * grown["allocated"]
    measure = "mapped" if is_unwritten else "allocated"
    return Trend(measure, allocated, levels[0], levels[-1], allocated)


def _steady_rate(levels: Sequence[Level], measure: str, earlier_floor: int | None) -> float:
    """Return the bytes a second by which the floor rises, or 0 if it does not rise evenly."""
    floors = _floors(levels, measure)
    grown = floors[-1] - floors[0]
    least = max(_LEAST_GROWTH, _LEAST_SHARE_OF_RSS * (levels[-1].rss + levels[-1].set_apart))
    if len(floors) < _PARTS or grown < least:
        return 0
    mean, halves = grown / (_PARTS - 1), _floors(levels, measure, 2 * _PARTS)
    rises = [later - earlier for earlier, later in itertools.pairwise(floors)]
    # In the middle, the loop may have stalled once: for output, or for another rank's census.
    slowest = min(rises[0], max(rises[1:-1]), rises[-1])
    is_even = slowest >= _SLOWEST_RISE * mean and all(0 <= r <= _FASTEST_RISE * mean for r in rises)
    has_levelled_off = halves[-1] - min(halves[-3:]) < _SLOWEST_RISE * mean
    is_tooth_of_saw = earlier_floor is not None and earlier_floor > floors[0] + grown / 2
    if not is_even or has_levelled_off or is_tooth_of_saw:
        return 0
    width = (levels[-1].worked - levels[0].worked) / _PARTS
    return statistics.linear_regression(range(_PARTS), floors).slope / width
