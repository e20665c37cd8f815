"""A level with its smoother, and the way from it down to the next. All methods are collective."""

import functools
import math
from collections.abc import Iterator

import torch

from petsctorch.kernels.multigrid import (
    Galerkin,
    Interpolation,
    Operator,
    Planes,
    Smoother,
    Step,
    Survey,
    Triple,
    Weighing,
    coarse_pattern,
    one_ghost,
)
from petsctorch.solvers.pc.multigrid.placement import Move, Placement


class Level:
    """An operator whose ghosts are filled, with all that a cycle needs on its grid.

    Args:
        above: The axes that were halved on the way here.
        axes: Those that the next level halves; none on the last level, which is one line.
        folded: Whether the next level may store one of each two links.
    """

    def __init__(
        self, operator: Operator, placement: Placement, above: Triple, axes: Triple, folded: bool
    ) -> None:
        self.operator, self.placement, self.axes, self.folded = operator, placement, axes, folded
        self.descent = Descent(operator, placement, axes, folded) if axes else None
        self._above = above

    @functools.cached_property
    def smoother(self) -> Smoother:
        """Made last, so that it takes the memory that coarsening has given back."""
        return Smoother(self.operator, self._above, self.axes)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.operator, self.smoother, self.descent) if part)

    @property
    def unknowns(self) -> int:
        return math.prod(self.placement.layout.sizes) * self.operator.pattern.size


class Descent:
    """Halves a level along one axis after another, and may then gather it onto fewer ranks."""

    def __init__(
        self, fine: Operator, placement: Placement, axes: tuple[int, ...], folded: bool
    ) -> None:
        self._fine, pattern, dtype = fine, fine.pattern, fine.links.data.dtype
        self._interpolations, self._patterns = [], []
        for axis in axes:
            halved = placement.halved(axis)
            interpolation = Interpolation(placement.space, halved.space, axis, pattern, dtype)
            placement, pattern = halved, coarse_pattern(pattern, interpolation, folded=folded)
            self._interpolations.append(interpolation)
            self._patterns.append(pattern)
        self._near, self.placement = placement, placement.gathered(pattern.size)
        self.coarse = Operator(self.placement.space, pattern, dtype)
        self.survey = Survey(self.coarse)
        self._move = None
        if self.placement is not placement:
            self._move = Move(placement, self.placement, pattern.size, torch.float64)
        # A vector for each grid on the way that is no level.
        between = self._interpolations[: None if self._move else -1]
        self._between = [
            i.coarse.planes(pattern.size, one_ghost(axes), torch.float64) for i in between
        ]
        self._kept_steps: list[Step] = []
        self._kept_bytes = 0

    @property
    def nbytes(self) -> int:
        planes = [*self._between, *(each.weights for each in self._interpolations)]
        moved = self._move.nbytes if self._move else 0
        return sum(each.data.nbytes for each in planes) + moved + self._kept_bytes

    def fill(self, *, keep: bool) -> None:
        """Compute the weights and the coarse operator. With `keep`, the work space stays."""
        if keep and not self._kept_steps:
            work = list(self._set_up_steps())
            self._kept_steps = [step for step, _ in work]
            self._kept_bytes = sum(nbytes for _, nbytes in work)
        for step in self._kept_steps or (step for step, _ in self._set_up_steps()):
            step()

    def restriction(self, fine: Smoother, coarse: Planes) -> list[Step]:
        vectors, steps = [fine.residual, *self._between, coarse], []
        for at, interpolation in enumerate(self._interpolations):
            steps += interpolation.restriction(vectors[at], vectors[at + 1], None if at else fine)
        if self._move:
            steps.append(functools.partial(self._move.forward, vectors[-2].owned, coarse.owned))
        return steps

    def prolongation(self, coarse: Planes, fine: Smoother) -> list[Step]:
        vectors, steps = [fine.x, *self._between, coarse], list[Step]()
        if self._move:
            steps.append(functools.partial(self._move.back, vectors[-2].owned, coarse.owned))
        for at, interpolation in reversed(list(enumerate(self._interpolations))):
            steps += interpolation.prolongation(vectors[at + 1], vectors[at], None if at else fine)
        return steps

    def _set_up_steps(self) -> Iterator[tuple[Step, int]]:
        """Yield each step, and the bytes that it needs. Each is made when it is asked for."""
        fine = self._fine
        for interpolation, pattern in zip(self._interpolations, self._patterns, strict=True):
            weighing = Weighing(fine, interpolation)
            yield weighing, weighing.nbytes
            del weighing
            coarse = self.coarse
            if interpolation.coarse is not coarse.space:
                coarse = Operator(interpolation.coarse, pattern, coarse.links.data.dtype)
            yield Galerkin(fine, interpolation, coarse), coarse.nbytes * (coarse is not self.coarse)
            if interpolation is not self._interpolations[-1]:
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
