"""One multigrid cycle, as a flat list of bound kernels and exchanges.

PETSc's PCMG would need a Mat, a KSP and Vecs for each level, and calls back into Python five times
on each. It could neither share ghosts between them nor take the residual from the smoother.
"""

import functools
from collections.abc import Sequence

from petsctorch.kernels.multigrid import Step
from petsctorch.solvers.pc.multigrid.levels import Level

# A W-cycle goes twice to a level that is this many times smaller than the last one it did that to,
_SHRUNK = 3
# but not to one so small that the calls would cost more than the work.
_FEWEST_UNKNOWNS = 500


def visited_twice(levels: Sequence[Level]) -> set[int]:
    """Return the levels of a W-cycle that each visit to the level above visits twice."""
    found, last = set(), levels[0].unknowns
    for depth, level in enumerate(levels[:-1]):
        if level.unknowns * _SHRUNK <= last and level.unknowns >= _FEWEST_UNKNOWNS:
            found, last = found | {depth}, level.unknowns
    return found


def cycle(levels: Sequence[Level], sweeps: int, twice: set[int], transpose: bool) -> list[Step]:
    """Return the steps that set the first level's x from its b.

    The second half mirrors the first, so the transposed matrix gives the transposed cycle.
    """

    @functools.cache
    def round_trip(depth: int) -> list[Step]:
        level, below = levels[depth], levels[depth + 1].smoother
        assert level.descent is not None
        return [
            *level.descent.restriction(level.smoother, below.b),
            *visit(depth + 1, from_zero=True),
            *(visit(depth + 1, from_zero=False) if depth + 1 in twice else ()),
            *level.descent.prolongation(below.x, level.smoother),
            *level.smoother.after(sweeps, transpose),
        ]

    def visit(depth: int, *, from_zero: bool) -> list[Step]:
        smoother = levels[depth].smoother
        if depth == len(levels) - 1:
            return smoother.solving(transpose)
        return smoother.before(sweeps, transpose, from_zero=from_zero) + round_trip(depth)

    steps = visit(0, from_zero=True)
    round_trip.cache_clear()  # The two functions refer to each other, and would outlive the levels.
    return steps
