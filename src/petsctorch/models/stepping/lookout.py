"""Look ahead in a model's forcing, so that steps neither pass an event nor straddle a jump.

Error control alone would get past a jump, but its estimate there is up to 100 times too small.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import torch

from petsctorch.models.stepping import forcing
from petsctorch.models.stepping.schedule import FINEST_STEP, Segment

# A jump is located to this many units of the clock's last digit.
_DIGITS = 64
# Roughness in both halves of an interval more often than this is a texture, and no single jump.
_MOST_FORKS = 3


class Lookout:
    """`has_events(times, in_hindsight=False)` is collective, and so are the methods that use it.

    Attributes:
        segment: The part of the solve that steps are in; a jump that is found ends it early.
    """

    def __init__(self, has_events: Callable[..., bool], span: float) -> None:
        self._has_events, self._safe = has_events, forcing.safe_step(span)
        self._allows_long_steps = True
        self.enter(Segment(Fraction(0), Fraction(0), -math.inf, math.inf))

    def enter(self, segment: Segment) -> None:
        self.segment = segment
        self._seen_until: Fraction | float = -math.inf

    def longest_step(self, now: Fraction, wanted: float) -> float:
        """Return `wanted` or less. The segment may have a new end afterwards."""
        wanted = wanted if self._allows_long_steps else min(wanted, self._safe)
        if min(now + Fraction(wanted), self.segment.end) <= self._seen_until:
            return wanted
        left = float(self.segment.end - now)
        if self._safe < wanted and self._safe < left and not self._is_rough(now, min(wanted, left)):
            self._seen_until = min(now + Fraction(wanted), self.segment.end)
            return wanted
        self._seen_until = now + Fraction(min(self._safe, left))
        if self._is_rough(now, min(self._safe, left)):
            self._locate(now, min(self._safe, left))
        return min(wanted, self._safe)

    def approves(self, first: Fraction, length: float) -> bool:
        """Look back on a step. After one that may have passed an event, none is long again."""
        if length > 1.1 * self._safe and self._has_events(self.times(first, length), True):
            self._allows_long_steps, self._seen_until = False, first
            return False
        return True

    def times(self, first: Fraction, length: float) -> torch.Tensor:
        times = forcing.times_across(float(first), length, self._safe)
        return times.clamp_(self.segment.earliest, self.segment.latest)

    def _locate(self, first: Fraction, length: float) -> None:
        forks = 0
        while length > max(FINEST_STEP * self._safe, _DIGITS * math.ulp(first)):
            length /= 2
            middle = first + Fraction(length)
            below, above = self._is_rough(first, length), self._is_rough(middle, length)
            forks += below and above
            if not (below or above) or forks > _MOST_FORKS:
                return
            first = first if below else middle
        # Until the end of the last sliver, the forcing from before the jump holds.
        old = self.segment
        end = min(first + Fraction(length), old.end)
        self.segment = Segment(old.start, end, old.earliest, max(float(first), old.earliest))

    def _is_rough(self, first: Fraction, length: float) -> bool:
        return self._has_events(self.times(first, length))
