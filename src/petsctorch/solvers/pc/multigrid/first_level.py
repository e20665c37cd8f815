"""Turn a Mat into the first level's operator: with whole lines, scaled rows, perhaps transposed."""

import math
from typing import NamedTuple

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.grid.layout import Layout
from petsctorch.kernels.multigrid import (
    Operator,
    Pattern,
    RowScales,
    Strengths,
    Survey,
    Triple,
    deficits,
    harshness,
    has_negative_rows,
    has_symmetric_links,
    may_smooth_by_points,
    write_transpose,
)
from petsctorch.solvers.pc.multigrid.levels import move_operator
from petsctorch.solvers.pc.multigrid.placement import Move, Placement
from petsctorch.solvers.pc.multigrid.reader import Reader

# Lines go along x, which needs no copies, unless another axis dominates in this share of the rows
# more, and twice as often.
_RARE = 0.01
# Longer lines are taken only if there is one for each rank.
_SHORT_LINE = 1024
# The transpose is taken if the rows are so much more negative than the columns.
_WORSE = 4


class Wishes(NamedTuple):
    """The options that shape the levels. With no `axis`, any lines go along the best one."""

    smoother: str
    axis: int | None
    precision: str

    def allow_points(self, operator: Operator, comm: MPI.Intracomm) -> bool:
        """Say whether to smooth a level, whose ghosts are filled, by points. Collective."""
        if self.smoother == "lines" or not may_smooth_by_points(operator):
            return False
        return self.smoother != "auto" or comm.allreduce(harshness(operator)) < 1


class FirstLevel:
    """For matrices with `size` rows at each point of `layout`. The methods are collective.

    Attributes:
        given: The matrix's own placement.
        order: The grid's axis for each of a level's; the lines run along the first.
        entry: Moves the matrix's vectors to `placement`.
        scales: Of the matrix's rows, if any has one. They come before a transposition.
        by_points: Whether it is to be smoothed by points, and not by lines.
        is_symmetric: Whether the links between points are.
        has_negative_rows: Whether any row of the matrix adds up to less than zero.
    """

    def __init__(
        self, layout: Layout, size: int, comm: MPI.Intracomm, tag: int, device: torch.device
    ) -> None:
        lacking = 3 - len(layout.sizes)
        splits, periodic = (*layout.splits, *[(1,)] * lacking), layout.periodic + (False,) * lacking
        self.given = Placement(Layout.of(splits, periodic, layout.rank), comm, tag, device)
        self.order: Triple = ()
        self.scales: RowScales | None = None
        self.is_symmetric = self.is_transposed = self.has_negative_rows = self.by_points = False
        self._reader, self._comm, self._size = Reader(layout, size, self.given), comm, size
        self._moved: Operator | None = None
        self._transposed: Operator | None = None
        self._held_bytes, self._has_whole_lines = 0, False

    @property
    def nbytes(self) -> int:
        """The bytes held beside the operator that `read` returned."""
        scales = self.scales.factors.data.nbytes if self.scales else 0
        return self.entry.nbytes + scales + self._held_bytes

    @property
    def is_in_place(self) -> bool:
        """Whether it has the matrix's own axes and ranks."""
        return not self.order[0] and self.placement.layout == self.given.layout

    def describe(self, point: Triple) -> str:
        return self._reader.describe(tuple(point[self.order.index(a)] for a in range(3)))

    def read(self, mat: PETSc.Mat, wishes: Wishes) -> tuple[Operator, Strengths | None]:
        """Return the last call's Operator again if it fits, with its ghosts filled.

        There are Strengths if it is to be smoothed by lines.
        """
        operator, strengths = self._placed(self._reader.read(mat, wishes.precision), wishes)
        self.is_symmetric = self._comm.allreduce(has_symmetric_links(operator), MPI.LAND)
        self._scale_conditions(operator)
        self.has_negative_rows = bool(self._comm.allreduce(has_negative_rows(operator)))
        # A spline is the same for the transpose.
        reach = min((operator.pattern.reach[axis] for axis in operator.space.axes), default=0)
        is_splined = self.by_points and reach > 1
        self.is_transposed = self.has_negative_rows and not (self.is_symmetric or is_splined)
        if self.is_transposed:
            of_rows, of_columns = self._comm.allreduce(deficits(operator))
            self.is_transposed = bool(of_rows > _WORSE * of_columns)
        self._held_bytes = operator.nbytes * self.is_transposed
        if not self.is_transposed:
            self._transposed = None
            return operator, strengths
        if operator.links.data.dtype == torch.float32:  # The columns' sums must be exact.
            self._reader.widen()
            return self.read(mat, wishes)
        mirrored = Pattern.of(self._size, (key.mirrored for key in operator.pattern.keys))
        self._transposed = self._room(self._transposed, mirrored, torch.float64)
        write_transpose(operator, self._transposed)
        self._transposed.exchange()
        return self._transposed, strengths

    def _room(self, last: Operator | None, pattern: Pattern, dtype: torch.dtype) -> Operator:
        if last and last.fits(self.placement.space, pattern, dtype):
            return last
        return Operator(self.placement.space, pattern, dtype)

    def _placed(self, given: Operator, wishes: Wishes) -> tuple[Operator, Strengths | None]:
        order, strengths = (0, 1, 2), None
        self.by_points = wishes.allow_points(given, self._comm)
        if not self.by_points:
            strengths = given.remembered(Survey)(self._comm.allreduce)
            axis = self._line_axis(strengths) if wishes.axis is None else wishes.axis
            order = (axis, *(other for other in range(3) if other != axis))  # type: ignore[assignment]
            strengths = strengths._replace(shares=[strengths.shares[a] for a in order])
        must_move = not self.by_points or self.given.is_thin
        if (order, must_move) != (self.order, self._has_whole_lines):
            self.order, self._has_whole_lines = order, must_move
            self.placement = self.given.with_whole_lines(order) if must_move else self.given
            self.entry = Move(self.given, self.placement, self._size, torch.float64, order)
        if self.is_in_place:
            self._moved = None
            return given, strengths
        pattern = Pattern.of(self._size, (key.turned(order) for key in given.pattern.keys))
        self._moved = self._room(self._moved, pattern, given.links.data.dtype)
        move_operator(given, self.given, self._moved, self.placement, order)
        self._moved.exchange()
        self._reader.forget_operator()
        return self._moved, strengths

    def _line_axis(self, strengths: Strengths) -> int:
        sizes, ranks = self.given.layout.sizes, self._comm.size
        most = max(math.prod(sizes) // ranks, _SHORT_LINE)
        scores = [(share + _RARE) * (1 + (a == 0)) for a, share in enumerate(strengths.dominance)]
        axes = [a for a in range(3) if sizes[a] <= most] or [sizes.index(min(sizes))]
        return max(axes, key=lambda a: scores[a] * (sizes[a] > 1))

    def _scale_conditions(self, operator: Operator) -> None:
        if self.is_symmetric or not self._comm.allreduce(RowScales.are_needed(operator)):
            self.scales = None
            return
        if not (self.scales and self.scales.operator is operator):
            self.scales = RowScales(operator)
        self.scales.scale_matrix()
        operator.exchange()
