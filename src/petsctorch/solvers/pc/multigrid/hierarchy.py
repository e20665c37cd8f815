"""All levels of one matrix, made again only as far as new values ask for it. Collective."""

import itertools
import math

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.grid.layout import Layout
from petsctorch.kernels.multigrid import (
    Operator,
    Pattern,
    Pins,
    RowScales,
    Strengths,
    Survey,
    Triple,
    floating_components,
    has_symmetric_links,
)
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.pc.base import Breakdown
from petsctorch.solvers.pc.grid import AXES
from petsctorch.solvers.pc.multigrid.levels import Level, move_operator
from petsctorch.solvers.pc.multigrid.placement import Move, Placement
from petsctorch.solvers.pc.multigrid.reader import Reader

# Lines go along x, which needs no copies, unless another axis dominates in this share of the rows
# more, and twice as often.
_RARE = 0.01
# Longer lines are taken only if there is one for each rank.
_SHORT_LINE = 1024
# An axis is halved once its links are this strong beside the other's. Halving makes them four times
# weaker, so the two end within a factor of 2.5.
_STRONG = 0.4


def _axes_to_halve(strengths: Strengths, sizes: Triple) -> Triple:
    axes = [axis for axis in (1, 2) if sizes[axis] > 1]
    strongest = max((strengths.shares[axis] for axis in axes), default=0)
    return tuple(axis for axis in axes if strengths.shares[axis] >= _STRONG * strongest)


class Hierarchy:
    """The levels for matrices with `size` rows at each point of `layout`.

    Attributes:
        order: The grid's axis for each of a level's; the lines run along the first.
        strengths: Of each level.
        entry: Moves the matrix's vectors to the first level.
        scales: Of the first level's rows, if any has one.
        generation: Rises whenever a level, or anything above, is replaced.
    """

    def __init__(
        self, layout: Layout, size: int, comm: MPI.Intracomm, tag: int, device: torch.device
    ) -> None:
        lacking = 3 - len(layout.sizes)
        splits, periodic = (*layout.splits, *[(1,)] * lacking), layout.periodic + (False,) * lacking
        self.given = Placement(Layout.of(splits, periodic, layout.rank), comm, tag, device)
        self.levels: list[Level] = []
        self.strengths: list[Strengths] = []
        self.order: Triple = ()
        self.scales: RowScales | None = None
        self.is_symmetric, self.generation = False, 0
        self._reader, self._comm, self._size = Reader(layout, size, self.given), comm, size
        self._top: Operator | None = None

    @property
    def nbytes(self) -> int:
        scales = self.scales.factors.data.nbytes if self.scales else 0
        return sum(level.nbytes for level in self.levels) + scales + self.entry.nbytes

    def update(
        self, mat: PETSc.Mat, axis: int | None, *, precision: str, is_singular: bool
    ) -> None:
        """Take a matrix's values, with lines along `axis`, or by default the best one."""
        # Whoever sets up twice will do so again, and gains from the work space that stays.
        keep = bool(self.levels)
        operator, strengths = self._first_operator(mat, axis, precision)
        self.is_symmetric = self._comm.allreduce(has_symmetric_links(operator), MPI.LAND)
        self._scale_conditions(operator)
        placement, surveys = self._placement, [strengths]
        for depth in itertools.count():
            axes = _axes_to_halve(surveys[-1], placement.layout.sizes)
            if (descent := self._level(depth, operator, placement, axes).descent) is None:
                break
            descent.fill(keep=keep)
            operator, placement = descent.coarse, descent.placement
            surveys.append(descent.survey(self._comm.allreduce))
        self.strengths = surveys
        with failing_together(self._comm):
            for depth, above in enumerate([strengths, *surveys[:-1]]):
                self._factor(depth, above, is_singular, keep)

    def _first_operator(
        self, mat: PETSc.Mat, axis: int | None, precision: str
    ) -> tuple[Operator, Strengths]:
        given = self._reader.read(mat, precision)
        strengths = Survey(given)(self._comm.allreduce)
        axis = self._line_axis(strengths) if axis is None else axis
        order = (axis, *(other for other in range(3) if other != axis))
        if order != self.order:
            self.order, self._top, self._placement = order, None, self.given.with_whole_lines(order)
            self.entry = Move(self.given, self._placement, self._size, torch.float64, order)
        strengths = strengths._replace(shares=[strengths.shares[a] for a in order])
        if not axis and self._placement.layout == self.given.layout:
            return given, strengths
        pattern = Pattern.of(self._size, (key.turned(order) for key in given.pattern.keys))
        top, dtype = self._top, given.links.data.dtype
        if top is None or (top.pattern, top.links.data.dtype) != (pattern, dtype):
            self._top = top = Operator(self._placement.space, pattern, dtype)
        move_operator(given, self.given, top, self._placement, order)
        top.exchange()
        self._reader.forget_operator()
        return top, strengths

    def _line_axis(self, strengths: Strengths) -> int:
        sizes, ranks = self.given.layout.sizes, self._comm.size
        most = max(math.prod(sizes) // ranks, _SHORT_LINE)
        scores = [(share + _RARE) * (1 + (a == 0)) for a, share in enumerate(strengths.dominance)]
        axes = [a for a in range(3) if sizes[a] <= most] or [sizes.index(min(sizes))]
        return max(axes, key=lambda a: scores[a] * (sizes[a] > 1))

    def _scale_conditions(self, operator: Operator) -> None:
        if self.is_symmetric or not self._comm.allreduce(RowScales.are_needed(operator)):
            self.generation += self.scales is not None
            self.scales = None
            return
        if not (self.scales and self.levels and self.levels[0].operator is operator):
            self.scales, self.generation = RowScales(operator), self.generation + 1
        self.scales.scale_matrix()
        operator.exchange()

    def _level(
        self, depth: int, operator: Operator, placement: Placement, axes: tuple[int, ...]
    ) -> Level:
        wanted = operator, axes, self.is_symmetric
        if [(old.operator, old.axes, old.folded) for old in self.levels[depth : depth + 1]] != [
            wanted
        ]:
            del self.levels[depth:]
            above = self.levels[-1].axes if depth else ()
            self.levels.append(Level(operator, placement, above, axes, self.is_symmetric))
            self.generation += 1
        return self.levels[depth]

    def _factor(self, depth: int, above: Strengths, is_singular: bool, keep: bool) -> None:
        level, pins = self.levels[depth], None
        # A singular line of the matrix itself is an error, unless a null space explains it.
        if depth or is_singular:
            sizes = above.sizes.where(above.sizes != 0, above.sizes.abs().max().clamp(min=1))
            always: list[int] = []
            if not level.axes:
                always = floating_components(level.operator, above.sizes)
                always = always or list(range(self._size * is_singular))
            pins = Pins(sizes, always)
        if (point := level.smoother.factor(pins, keep=keep)) is None:
            return
        if depth:
            raise Breakdown(f"a line of level {depth} is singular or not finite")
        at = self._reader.describe(tuple(point[self.order.index(a)] for a in range(3)))
        raise Breakdown(
            f"the line along {AXES[self.order[0]]} is singular at {at}; if the matrix has a null "
            "space, give it with setNullSpace"
        )
