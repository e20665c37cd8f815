"""The Rosenbrock method Rodas4 of Hairer and Wanner, and its step-size control.

It has order 4 with an embedded method of order 3, and is L-stable and stiffly accurate. Stage i
solves (I / (GAMMA h) - J) k_i = f(t + NODES_i h, y + Σ A_ij k_j) + Σ C_ij k_j / h + DRIFT_i h f_t.
The last stage's argument plus k_6 is the new state, and k_6 is the error estimate.

The estimate can miss that a reactant has run out, as a / (a + K) is near 1 on both sides of zero
for a small K. So a step is also rejected if it takes a species below zero although the rate at zero
is not negative. Within the tolerance, the species is set to zero instead.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

from petsctorch.models.stepping import forcing


def _lower_triangle(*rows: tuple[float, ...]) -> np.ndarray:
    return np.array([[*row, *[0.0] * (STAGES - len(row))] for row in ((), *rows)])


STAGES = 6
GAMMA = 0.25
NODES = np.array([0.0, 0.386, 0.21, 0.63, 1.0, 1.0])
DRIFT = np.array([0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0])
_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
A = _lower_triangle(
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _FIFTH,
    (*_FIFTH, 1.0),
)
C = _lower_triangle(
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
    (
        8.083246795921522,
        -7.981132988064893,
        -31.52159432874371,
        16.31930543123136,
        -6.058818238834054,
    ),
)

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
