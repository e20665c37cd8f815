"""One multigrid cycle, as a flat list of bound kernels and exchanges.

PETSc's PCMG would need a Mat, a KSP and Vecs for each level, and calls back into Python five times
on each. It could neither share ghosts between them nor take the residual from the smoother.
"""

from collections.abc import Sequence

from petsctorch.kernels.multigrid import Step
from petsctorch.solvers.pc.multigrid.hierarchy import Hierarchy
from petsctorch.solvers.pc.multigrid.levels import Level

# A level is visited twice only if it is this many times smaller than the last such level,
_SHRUNK = 3
# and not so small that the calls would cost more than the work.
_FEWEST_UNKNOWNS = 1000
# Left to choose, the cycle does so where interpolation is poor: across jumps, and in a strong flow.
_ROUGH = 0.2
# Noise that averages out on the way down needs no such help.
_PERSISTENT = 0.8
# A second visit would square the errors of a cycle that diverges, which these links hint at.
_WRONG_SIGNS = 0.01


def visited_twice(hierarchy: Hierarchy, kind: str) -> frozenset[int]:
    """Return the levels that each visit to the level above visits twice, in a cycle of `kind`."""
    levels, found = hierarchy.levels, set[int]()
    is_scalar = levels[0].operator.pattern.size == 1
    is_safe = is_scalar and (
        hierarchy.first.is_symmetric or hierarchy.strengths[0].wrong_signs < _WRONG_SIGNS
    )
    last, rough = levels[0].unknowns, max(_ROUGH, _PERSISTENT * hierarchy.strengths[0].roughness)
    for depth, (level, strengths) in enumerate(zip(levels[:-1], hierarchy.strengths, strict=False)):
        pays = is_safe and depth > 1 and strengths.roughness > rough
        is_wanted = kind == "w" or (kind == "auto" and pays)
        if is_wanted and _FEWEST_UNKNOWNS <= level.unknowns <= last / _SHRUNK:
            found, last = found | {depth}, level.unknowns
    return frozenset(found)


def cycle(
    levels: Sequence[Level], sweeps: int, twice: frozenset[int], transpose: bool
) -> list[Step]:
    """Return the steps that set the first level's x from its b.

    The second half mirrors the first, so the transposed matrix gives the transposed cycle.
    """
    visits = levels[-1].smoother.solving(transpose)  # all that one visit from above does to a level
    for depth in reversed(range(len(levels) - 1)):
        smoother, below, descent = (
            levels[depth].smoother,
            levels[depth + 1].smoother,
            levels[depth].descent,
        )
        assert descent is not None
        round_trip = [
            *descent.restriction(smoother, below.b),
            *visits,
            *descent.prolongation(below.x, smoother),
            *smoother.after(sweeps, transpose),
        ]
        visits = smoother.before(sweeps, transpose, from_zero=True) + round_trip
        if depth in twice:
            visits += smoother.before(sweeps, transpose, from_zero=False) + round_trip
    return visits
