"""Tell a solve that has come to a halt from one that is only passing a fast transient."""

import math
import warnings
from collections.abc import Callable

from petsctorch.models.stepping.schedule import FINEST_STEP, MOST_FINE_STEPS

# Newton's method holds up a solve if it fails this often in so many tries, which together change
# the state by less than this share.
_FAILURES, _TRIES, _LEAST_CHANGE = 10, 50, 0.01
# That gets a warning, or is an error, if at such a pace the end is this many tries away.
_FAR, _OUT_OF_REACH = 1e4, 1e6
_IN_A_ROW = 3


class Progress:
    """Sees every try of a step. Collective."""

    def __init__(self, span: float, time_scale: Callable[[], float]) -> None:
        """`time_scale` gives the time in which the present rates would change a species wholly."""
        self._span, self._time_scale = span, time_scale
        self._fine_steps = self._tries = self._failures = 0
        self._gained, self._proposal, self._rejections = 0.0, 0.0, 0

    def foreseen_fall(self, proposal: float, was_rejected: bool) -> float:
        """Return a factor for PETSc's next step, given after each accepted one.

        PETSc expects the best length to stay. While that keeps falling, as towards an ignition or a
        blow-up, it would try every step twice.
        """
        fall, self._proposal = proposal / (self._proposal or proposal or 1.0), proposal
        is_falling = fall < 1 and (was_rejected or self._rejections >= _IN_A_ROW)
        self._rejections = (self._rejections + was_rejected) * is_falling
        return max(fall, 0.5) if self._rejections >= _IN_A_ROW else 1.0

    def check(self, elapsed: float, gained: float, next_step: float, failures: int) -> None:
        """Raise FloatingPointError if the end is out of reach."""
        self._fine_steps = (self._fine_steps + 1) * (elapsed + next_step == elapsed)
        finest = FINEST_STEP * max(elapsed, FINEST_STEP * self._span)
        if not next_step > finest or self._fine_steps > MOST_FINE_STEPS:
            raise FloatingPointError(
                f"the step fell to {next_step:g}, as it does where a solution blows up"
            )
        self._tries, self._failures = self._tries + 1, self._failures + failures
        self._gained += gained
        # A verdict waits for a failure, whose cause in the user's function is then still known.
        if self._tries < _TRIES * (1 if failures else 2):
            return
        ahead = self._tries * (self._span - elapsed) / self._gained if self._gained else math.inf
        is_troubled = ahead > _FAR and failures and self._failures >= _FAILURES
        if is_troubled and self._gained < _LEAST_CHANGE * self._time_scale():
            cause = (
                "the nonlinear solve keeps failing; if a rate jumps or has an infinite slope at a "
                "value where the state stays, smooth the jump, as with tanh, or move it to zero"
            )
            if ahead > _OUT_OF_REACH:
                raise FloatingPointError(f"the step fell to {next_step:g}, since {cause}")
            warnings.warn(f"the solve will take thousands of steps, since {cause}", stacklevel=1)
        self._tries = self._failures = 0
        self._gained = 0.0
