"""All levels of one matrix, made again only as far as new values ask for it. Collective."""

import functools
import itertools
import math

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.kernels.multigrid import (
    DirectSolver,
    LineSmoother,
    Operator,
    Pins,
    PointFactors,
    Strengths,
    Survey,
    Triple,
    floating_components,
    has_fixed_rows,
    may_aggregate,
)
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.pc.base import Breakdown
from petsctorch.solvers.pc.grid import AXES
from petsctorch.solvers.pc.multigrid.first_level import FirstLevel, Wishes
from petsctorch.solvers.pc.multigrid.ilu_smoother import ILUSmoother
from petsctorch.solvers.pc.multigrid.levels import Level, Plan
from petsctorch.solvers.pc.multigrid.placement import Placement

# An axis is halved once its links are this strong beside the other's. Halving makes them four times
# weaker, so the two end within a factor of 2.5.
_STRONG = 0.4
# Inverting more would cost more than another level.
_MOST_UNKNOWNS_INVERTED = 300


def _axes_to_halve(strengths: Strengths, sizes: Triple) -> Triple:
    axes = [axis for axis in (1, 2) if sizes[axis] > 1]
    strongest = max((strengths.shares[axis] for axis in axes), default=0)
    return tuple(axis for axis in axes if strengths.shares[axis] >= _STRONG * strongest)


class Hierarchy:
    """The `levels` below `first`, and the `strengths` of those that solve for lines or for all."""

    def __init__(self, first: FirstLevel) -> None:
        self.first, self._comm = first, first.given.comm
        self.levels: list[Level] = []
        self.updates = 0
        self.strengths: dict[int, Strengths] = {}
        self._is_narrow: bool | None = None

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in self.levels) + self.first.nbytes if self.levels else 0

    def update(self, mat: PETSc.Mat, wishes: Wishes, is_singular: bool) -> None:
        """Take a matrix's values."""
        # Whoever sets up twice will do so again, and gains from the work space that stays.
        keep, self._is_narrow = bool(self.levels), None
        self.updates += 1
        operator, strengths = self.first.read(mat, wishes)
        self.strengths = {0: strengths} if strengths else {}
        placement, by_points = self.first.placement, strengths is None
        for depth in itertools.count():
            plan = self._plan(depth, operator, by_points)._replace(by_ilu=wishes.smoother == "ilu")
            if (descent := self._level(depth, operator, placement, plan).descent) is None:
                break
            descent.fill(keep=keep)
            is_last = by_points and _is_small(descent.coarse) and descent.placement.busy_ranks == 1
            by_points = is_last or (by_points and wishes.allow_points(descent.coarse, self._comm))
            if not by_points and descent.placement.cuts_lines:
                plan = plan._replace(lines_below=True)
                descent = self._level(depth, operator, placement, plan).descent
                assert descent is not None
                descent.fill(keep=keep)
            if is_last or not by_points:
                self.strengths[depth + 1] = descent.coarse.remembered(Survey)(self._comm.allreduce)
            operator, placement = descent.coarse, descent.placement
        largest = functools.partial(self._comm.allreduce, op=MPI.MAX)
        for depth, level in enumerate(self.levels):
            if isinstance(level.factors, PointFactors) and not level.factors.factor(largest):
                raise Breakdown(f"a point's own block is singular on level {depth}")
        with failing_together(self._comm):
            for depth, level in enumerate(self.levels):
                if isinstance(level.factors, ILUSmoother) and not level.factors.factor():
                    raise Breakdown(f"ILU meets a singular pivot on level {depth}")
            for depth in self.strengths:
                self._factor(depth, is_singular, keep)

    @torch.inference_mode(False)  # It may make copies that later set-ups write.
    def narrow(self) -> bool:
        """Make ready for vectors in float32, and say whether they suit the present values."""
        if self._is_narrow is None:
            links = self.levels[0].operator.links.data
            points = [f for level in self.levels if isinstance(f := level.factors, PointFactors)]
            # A GPU would have to wait for each vector's norm.
            is_worth = links.dtype == torch.float32 and links.is_cpu and self.first.is_in_place
            fits = [factors.narrow() for factors in points if is_worth]
            self._is_narrow = bool(fits) and self._comm.allreduce(all(fits), MPI.LAND)
        return self._is_narrow

    def _plan(self, depth: int, operator: Operator, by_points: bool) -> Plan:
        folded, space = self.first.is_symmetric, operator.space
        if not by_points:
            return Plan(False, _axes_to_halve(self.strengths[depth], space.sizes), folded)
        if depth in self.strengths:
            return Plan(True, (), folded)
        merges = self._comm.allreduce(may_aggregate(operator), MPI.LAND)
        splines = tuple(
            a for a in space.axes if operator.pattern.reach[a] > 1 and not space.has_seam(a)
        )
        masked = bool(merges or splines) and self._comm.allreduce(has_fixed_rows(operator), MPI.LOR)
        if merges:
            return Plan(True, space.axes, folded, aggregates=True, masked=masked)
        return Plan(True, space.axes, folded, splines=() if masked else splines)

    def _level(self, depth: int, operator: Operator, placement: Placement, plan: Plan) -> Level:
        for old in self.levels[depth : depth + 1]:
            # Whole lines that are no longer needed do no harm.
            if old.operator is operator and old.plan in (plan, plan._replace(lines_below=True)):
                return old
        del self.levels[depth:]
        above = self.levels[-1].plan.axes if depth else ()
        self.levels.append(Level(operator, placement, above, plan))
        return self.levels[depth]

    def _factor(self, depth: int, is_singular: bool, keep: bool) -> None:
        level, pins = self.levels[depth], None
        above, smoother = self.strengths.get(depth - 1, self.strengths[depth]), level.factors
        # A singular line of the matrix itself is an error, unless a null space explains it.
        if depth or is_singular:
            sizes = above.sizes.where(above.sizes != 0, above.sizes.abs().max().clamp(min=1))
            always: list[int] = []
            if not level.plan.axes:
                if not isinstance(smoother, DirectSolver):  # That finds them itself.
                    always = floating_components(level.operator, above.sizes)
                always = always or list(range(len(sizes) * is_singular))
            pins = Pins(sizes, always)
        if isinstance(smoother, DirectSolver):
            if not (pins and smoother.factor(pins, depth)):
                raise Breakdown(f"level {depth} is singular or not finite")
            return
        assert isinstance(smoother, LineSmoother)
        if (point := smoother.factor(pins, keep=keep)) is None:
            return
        if depth:
            raise Breakdown(f"a line of level {depth} is singular or not finite")
        raise Breakdown(
            f"the line along {AXES[self.first.order[0]]} is singular at "
            f"{self.first.describe(point)}; give any null space with setNullSpace"
        )


def _is_small(operator: Operator) -> bool:
    return math.prod(operator.space.sizes) * operator.pattern.size <= _MOST_UNKNOWNS_INVERTED
