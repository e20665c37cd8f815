"""All levels of one matrix, made again only as far as new values ask for it. Collective."""

import itertools

from petsc4py import PETSc

from petsctorch.kernels.multigrid import Operator, Pins, Strengths, Triple, floating_components
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.pc.base import Breakdown
from petsctorch.solvers.pc.grid import AXES
from petsctorch.solvers.pc.multigrid.first_level import FirstLevel
from petsctorch.solvers.pc.multigrid.levels import Level
from petsctorch.solvers.pc.multigrid.placement import Placement

# An axis is halved once its links are this strong beside the other's. Halving makes them four times
# weaker, so the two end within a factor of 2.5.
_STRONG = 0.4


def _axes_to_halve(strengths: Strengths, sizes: Triple) -> Triple:
    axes = [axis for axis in (1, 2) if sizes[axis] > 1]
    strongest = max((strengths.shares[axis] for axis in axes), default=0)
    return tuple(axis for axis in axes if strengths.shares[axis] >= _STRONG * strongest)


class Hierarchy:
    """The `levels` below `first`, and the `strengths` of each."""

    def __init__(self, first: FirstLevel) -> None:
        self.first, self._comm = first, first.given.comm
        self.levels: list[Level] = []
        self.strengths: list[Strengths] = []

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in self.levels) + self.first.nbytes if self.levels else 0

    def update(self, mat: PETSc.Mat, axis: int | None, precision: str, is_singular: bool) -> None:
        """Take a matrix's values, with lines along `axis`, or by default the best one."""
        # Whoever sets up twice will do so again, and gains from the work space that stays.
        keep = bool(self.levels)
        operator, strengths = self.first.read(mat, axis, precision)
        placement, self.strengths = self.first.placement, [strengths]
        for depth in itertools.count():
            axes = _axes_to_halve(self.strengths[-1], placement.layout.sizes)
            if (descent := self._level(depth, operator, placement, axes).descent) is None:
                break
            descent.fill(keep=keep)
            operator, placement = descent.coarse, descent.placement
            self.strengths.append(descent.survey(self._comm.allreduce))
        with failing_together(self._comm):
            for depth in range(len(self.levels)):
                self._factor(depth, is_singular, keep)

    def _level(self, depth: int, operator: Operator, placement: Placement, axes: Triple) -> Level:
        folded = self.first.is_symmetric
        for old in self.levels[depth : depth + 1]:
            if (old.operator, old.axes, old.folded) == (operator, axes, folded):
                return old
        del self.levels[depth:]
        above = self.levels[-1].axes if depth else ()
        self.levels.append(Level(operator, placement, above, axes, folded))
        return self.levels[depth]

    def _factor(self, depth: int, is_singular: bool, keep: bool) -> None:
        level, above, pins = self.levels[depth], self.strengths[max(depth - 1, 0)], None
        # A singular line of the matrix itself is an error, unless a null space explains it.
        if depth or is_singular:
            sizes = above.sizes.where(above.sizes != 0, above.sizes.abs().max().clamp(min=1))
            always: list[int] = []
            if not level.axes:
                always = floating_components(level.operator, above.sizes)
                always = always or list(range(len(sizes) * is_singular))
            pins = Pins(sizes, always)
        if (point := level.smoother.factor(pins, keep=keep)) is None:
            return
        if depth:
            raise Breakdown(f"a line of level {depth} is singular or not finite")
        raise Breakdown(
            f"the line along {AXES[self.first.order[0]]} is singular at "
            f"{self.first.describe(point)}; give any null space with setNullSpace"
        )
