"""The semi-discrete wave-propagation method.

See Ketcheson, Parsani and LeVeque, SIAM J. Sci. Comput. 35 (2013).
"""

import numpy as np

from petsctorch.claw.sweeps.methods import SharpClaw
from petsctorch.claw.sweeps.problem import Problem
from petsctorch.claw.sweeps.stencil import Terms
from petsctorch.claw.sweeps.weno import RECONSTRUCTIONS


def change(problem: Problem, method: SharpClaw) -> Terms:
    """Return dt times the rate of change of q."""
    stencil, aux, total = problem.stencil, problem.aux, problem.q * 0
    for axis in range(problem.num_dim):
        ratio = problem.dt / (problem.delta[axis] * problem.capacity)
        rows = zip(*(stencil.shifted(problem.q, axis, by) for by in range(-2, 3)), strict=True)
        (faces,) = stencil.stored(np.array(list(map(RECONSTRUCTIONS[method.lim_type], rows))))
        lower, upper = faces.T
        left, aux_left = (stencil.shifted(each, axis, -1) for each in (upper, aux))
        between = problem.solve(axis, left, lower, aux_left)
        peak = problem.courant_number(between.speeds, ratio, axis, lines=1)
        leftward, rightward = stencil.stored(between.leftward, between.rightward, peak=peak)
        # The jump within the cell stays in it, whichever way its waves go.
        within = problem.solve(axis, lower, upper, aux)
        entering = stencil.shifted(leftward, axis, 1) + rightward
        (total,) = stencil.stored(total - (entering + within.leftward + within.rightward) * ratio)
    return total
