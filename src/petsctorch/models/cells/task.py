"""What to do to every cell, and the rules of step control that both integrators follow.

The error estimate can miss that a reactant has run out, as a / (a + K) is near 1 on both sides of
zero for a small K. So a step is also rejected if it takes a species below zero although the rate at
zero is not negative. Within the tolerance, the species is set to zero instead.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

from petsctorch.models.stepping import forcing

# A step changes by SAFETY * error ** -0.25, within these bounds.
SAFETY, MOST_SHRINK, MOST_GROWTH = 0.9, 0.2, 6.0
# The first step changes the state by this share of itself.
FIRST_CHANGE = 0.01
# A species whose rate would use it up in this many steps is about to run out.
RUNNING_OUT = 4.0


class Outcome(IntEnum):
    FINISHED = 0
    NOT_FINITE = 1
    STEP_TOO_SMALL = 2
    TOO_MANY_STEPS = 3


@dataclass(frozen=True)
class Task:
    """What to do to every cell.

    The function gets times between `earliest` and `latest`. `atol` is (n,); with `follows_state`,
    each cell adds the default of `stepping.sizes` to it. A step beyond `safe_step` needs forcing
    that is smooth.
    """

    start_time: float
    duration: float
    earliest: float
    latest: float
    rtol: float
    atol: np.ndarray
    follows_state: bool
    max_step: float
    safe_step: float
    max_steps: int

    def sample_times(self) -> torch.Tensor:
        times = forcing.times_across(self.start_time, self.duration, self.safe_step)
        return times.clamp_(self.earliest, self.latest)
