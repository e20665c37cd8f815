"""Cut a span of time at the moments where a user's functions switch."""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from petsctorch.models.arguments import positive_number, real_tensor

# Clocks hold two floats, so a fast transient may come late. But steps below this share of the
# elapsed time, or this many below the last digit of one float, are closing in on a singularity.
FINEST_STEP, MOST_FINE_STEPS = 1e-30, 3000


@dataclass(frozen=True)
class Segment:
    """A span that no step leaves.

    Its ends are exact, since a float cannot hold a femtosecond on a late clock. Functions get times
    from `earliest` to `latest` only, so at a switch it does not matter whether they test > or >=.
    """

    start: Fraction
    end: Fraction
    earliest: float
    latest: float


def checked_switch_times(given: Any) -> tuple[float, ...]:
    """Return a number, or any sequence of them, as distinct floats in order."""
    times = real_tensor(() if given is None else given, "switch_times").flatten()
    if not times.isfinite().all():
        raise ValueError(f"switch_times must be finite, not {given!r}")
    return tuple(times.unique().tolist())


def checked_max_step(given: Any) -> float:
    return math.inf if given is None or given == math.inf else positive_number("max_step", given)


def segments(start: Fraction, end: Fraction, switch_times: tuple[float, ...]) -> list[Segment]:
    """Return the parts of a span between `switch_times`."""
    switches = {Fraction(time) for time in switch_times if start <= time <= end}
    return [
        Segment(
            first,
            last,
            math.nextafter(first, math.inf) if first in switches else -math.inf,
            math.nextafter(last, -math.inf) if last in switches else math.inf,
        )
        for first, last in itertools.pairwise(sorted(switches | {start, end}))
    ]
