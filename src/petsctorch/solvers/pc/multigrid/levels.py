"""A level with its smoother, and the way from it down to the next. All methods are collective."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from petsctorch.kernels.multigrid import (
    Aggregation,
    DirectSolver,
    Galerkin,
    Interpolation,
    LineSmoother,
    LineWeighing,
    Operator,
    Planes,
    PointFactors,
    PointSmoother,
    PointWeighing,
    Scheme,
    Step,
    Triple,
    coarse_pattern,
)
from petsctorch.solvers.pc.multigrid.ilu_smoother import ILUSmoother
from petsctorch.solvers.pc.multigrid.placement import Move, Placement

Smoother = LineSmoother | PointSmoother | ILUSmoother


class Plan(NamedTuple):
    """How a level is smoothed, and how the next one is made from it.

    Attributes:
        axes: Those that are halved; none on the last level, which is solved.
        folded: Whether the links are symmetric, so that one of each two will do.
        aggregates: Whether points are merged, and not interpolated; `masked` if some are left out.
        splines: The axes along which interpolation is not linear.
        lines_below: Whether the next level must have whole lines, although this one need not.
        by_ilu: Whether points are smoothed by ILU, and not by Chebyshev's method.
    """

    by_points: bool
    axes: Triple
    folded: bool
    aggregates: bool = False
    masked: bool = False
    splines: Triple = ()
    lines_below: bool = False
    by_ilu: bool = False


class Level:
    """An operator whose ghosts are filled, with all that a cycle needs on its grid.

    Args:
        above: The axes that were halved on the way here.
    """

    def __init__(self, operator: Operator, placement: Placement, above: Triple, plan: Plan) -> None:
        self.operator, self.placement, self.plan, self._above = operator, placement, plan, above
        self.descent = Descent(operator, placement, plan) if plan.axes else None
        self._point_smoothers: dict[torch.dtype, PointSmoother] = {}

    @functools.cached_property
    def factors(self) -> LineSmoother | PointFactors | ILUSmoother | DirectSolver:
        """Made last, so that they take the memory that coarsening has given back."""
        if not self.plan.by_points:
            return LineSmoother(self.operator, self._above, self.plan.axes)
        if not self.plan.axes:
            return DirectSolver(self.operator, self._above)
        if self.plan.by_ilu:
            return ILUSmoother(self.operator, self.placement.layout)
        return PointFactors(self.operator, is_symmetric=self.plan.folded)

    def smoother(self, dtype: torch.dtype) -> Smoother | DirectSolver:
        """Only a PointSmoother's vectors follow `dtype`; the others' are in float64."""
        if not isinstance(self.factors, PointFactors):
            return self.factors
        if dtype not in self._point_smoothers:
            self._point_smoothers[dtype] = PointSmoother(self.factors, dtype)
        return self._point_smoothers[dtype]

    @property
    def nbytes(self) -> int:
        parts = self.operator, self.factors, self.descent, *self._point_smoothers.values()
        return sum(part.nbytes for part in parts if part)

    @property
    def unknowns(self) -> int:
        return math.prod(self.placement.layout.sizes) * self.operator.pattern.size


class Descent:
    """Halves a level along its axes, and may then gather it onto fewer ranks."""

    def __init__(self, fine: Operator, placement: Placement, plan: Plan) -> None:
        self._fine, pattern, dtype = fine, fine.pattern, fine.links.data.dtype
        self._weighing = PointWeighing if plan.by_points else LineWeighing
        self._transfers: list[Aggregation | Interpolation] = []
        self._patterns = []
        for axes in [plan.axes] if plan.aggregates else [(axis,) for axis in plan.axes]:
            before, placement = placement.space, functools.reduce(Placement.halved, axes, placement)
            transfer: Aggregation | Interpolation
            if plan.aggregates:
                transfer = Aggregation(before, placement.space, pattern, masked=plan.masked)
                pattern = transfer.coarse_pattern(folded=plan.folded)
            else:
                scheme = Scheme(axes[0], axes[0] in plan.splines)
                transfer = Interpolation(before, placement.space, scheme, pattern, dtype)
                pattern = coarse_pattern(pattern, transfer, folded=plan.folded)
            self._transfers.append(transfer)
            self._patterns.append(pattern)
        whole = placement.with_whole_lines((0, 1, 2)) if plan.lines_below else placement
        self._near, self.placement = placement, whole.gathered(pattern.size)
        self.coarse = Operator(self.placement.space, pattern, dtype)
        self._move = None
        if self.placement is not placement:
            self._move = Move(placement, self.placement, pattern.size, torch.float64)
        self._widths = tuple((axis in plan.axes) + (axis in plan.splines) for axis in range(3))
        self._vectors: dict[torch.dtype, list[Planes]] = {}
        self._kept_steps: list[Step] = []
        self._kept_bytes = 0

    @property
    def nbytes(self) -> int:
        vectors = (each.data for some in self._vectors.values() for each in some)
        parts = *self._transfers, *vectors, self._move
        return sum(part.nbytes for part in parts if part is not None) + self._kept_bytes

    def fill(self, *, keep: bool) -> None:
        """Compute the weights and the coarse operator. With `keep`, the work space stays."""
        if keep and not self._kept_steps:
            work = list(self._set_up_steps())
            self._kept_steps = [step for step, _ in work]
            self._kept_bytes = sum(nbytes for _, nbytes in work)
        for step in self._kept_steps or (step for step, _ in self._set_up_steps()):
            step()

    def restriction(self, fine: Smoother, coarse: Planes) -> list[Step]:
        vectors, steps = [fine.residual, *self._between(fine.x.data.dtype), coarse], []
        for at, transfer in enumerate(self._transfers):
            steps += transfer.restriction(vectors[at], vectors[at + 1], None if at else fine)
        if self._move:
            steps.append(functools.partial(self._move.forward, vectors[-2].owned, coarse.owned))
        return steps

    def prolongation(self, coarse: Planes, fine: Smoother) -> list[Step]:
        vectors, steps = [fine.x, *self._between(fine.x.data.dtype), coarse], list[Step]()
        if self._move:
            steps.append(functools.partial(self._move.back, vectors[-2].owned, coarse.owned))
        for at, transfer in reversed(list(enumerate(self._transfers))):
            steps += transfer.prolongation(vectors[at + 1], vectors[at], None if at else fine)
        return steps

    def _between(self, dtype: torch.dtype) -> list[Planes]:
        """Return a vector for each grid on the way that is no level."""
        if dtype not in self._vectors:
            transfers, n = self._transfers[: None if self._move else -1], self.coarse.pattern.size
            self._vectors[dtype] = [t.coarse.planes(n, self._widths, dtype) for t in transfers]
        return self._vectors[dtype]

    def _set_up_steps(self) -> Iterator[tuple[Step, int]]:
        """Yield each step, and the bytes that it needs. Each is made when it is asked for."""
        fine = self._fine
        for transfer, pattern in zip(self._transfers, self._patterns, strict=True):
            if isinstance(transfer, Interpolation):
                weighing = self._weighing(fine, transfer)
                yield weighing, weighing.nbytes
                del weighing
            coarse = self.coarse
            if transfer.coarse is not coarse.space:
                coarse = Operator(transfer.coarse, pattern, coarse.links.data.dtype)
            nbytes = coarse.nbytes * (coarse is not self.coarse)
            if isinstance(transfer, Interpolation):
                yield Galerkin(fine, transfer, coarse), nbytes
            else:
                yield transfer.coarsening(fine, coarse), nbytes
            if transfer is not self._transfers[-1]:
                yield coarse.exchange, 0
            fine = coarse
        if self._move:
            yield functools.partial(move_operator, fine, self._near, self.coarse, self.placement), 0
        yield self.coarse.exchange, 0


def move_operator(
    source: Operator, where: Placement, target: Operator, to: Placement, order: Triple = (0, 1, 2)
) -> None:
    """Copy an operator to another placement, whose axis k is its axis `order[k]`."""
    turned = {key.turned(order): plane for key, plane in source.pattern.link_planes.items()}
    links = [(turned[key], plane) for key, plane in target.pattern.link_planes.items()]
    sums = [(plane, plane) for plane in range(len(source.pattern.pairs))]
    for before, after, planes in (
        (source.links, target.links, links),
        (source.sums, target.sums, sums),
    ):
        # A plane at a time, which keeps the buffers small.
        move = Move(where, to, 1, before.data.dtype, order)
        for old, new in planes:
            move.forward(before.owned[old, None], after.owned[new, None])
