"""Interpolation from every second point along one axis, with weights that follow the matrix.

The even points are the coarse ones. Each unknown is interpolated from its own kind, and restriction
is the transpose.

Weights lie on the coarse grid: point I has those of the fine point 2 I + 1, and zeros if there is
none. So a periodic axis of odd length needs no case of its own here.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol

import torch

from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind_each
from petsctorch.kernels.multigrid._operator import Pattern
from petsctorch.kernels.multigrid._planes import (
    HERE,
    Planes,
    Points,
    Space,
    Step,
    Triple,
    along,
    every,
    one_ghost,
    replaced,
)


def weight(read: Reader, unknown: int, side: int, at: Triple) -> Term:
    """Return the weight of the lower (0) or upper (1) neighbour in the odd point after `at`."""
    return read("weights", 2 * unknown + side, at)


def doubled(points: Points, axis: int, plus: int = 0) -> Points:
    """Return the fine points 2 I + `plus` for the coarse points I."""
    coarse = points[axis]
    return replaced(points, axis, range(2 * coarse.start + plus, 2 * coarse.stop + plus - 1, 2))


class Settled(Protocol):
    """What an interpolation asks of the Smoother on its fine grid."""

    @property
    def periods(self) -> Sequence[int]: ...

    def is_settled(self, point: Triple) -> bool: ...


class Interpolation:
    """The weights from `coarse` to `fine` for a matrix of `pattern`, and their kernels."""

    def __init__(
        self, fine: Space, coarse: Space, axis: int, pattern: Pattern, dtype: torch.dtype
    ) -> None:
        self.fine, self.coarse, self.axis = fine, coarse, axis
        self._size, reach = pattern.size, pattern.reach
        widths = replaced(reach, axis, reach[axis] // 2 + 1)
        self.weights = coarse.planes(2 * self._size, widths, dtype)

    @property
    def nbytes(self) -> int:
        return self.weights.data.nbytes

    def restriction(self, fine: Planes, coarse: Planes, smoother: Settled | None) -> list[Step]:
        """Return the steps that set `coarse` from `fine`, which needs one ghost.

        If `fine` is a smoother's residual, the lines that have none are not read.
        """
        steps = list(fine.exchanges)
        for points, live in self._parts(self.coarse.box, smoother):
            sources = {"weights": self.weights.at(points), "out": coarse.at(points)}
            rows = fine.at(doubled(points, self.axis))
            kernels = bind_each(self._size, _restricted, self.axis, live, fine=rows, **sources)
            reach = one_ghost([self.axis])
            steps.append(self.fine.layered(kernels, doubled(points, self.axis), reach))
        return steps

    def prolongation(self, coarse: Planes, fine: Planes, smoother: Settled | None) -> list[Step]:
        """Return the steps that set `fine` from `coarse`, which needs one ghost.

        If `fine` is a smoother's x they add to it, but for the lines that it will replace unread.
        """
        axis, steps = self.axis, list(coarse.exchanges)
        for (box, live), parity in itertools.product(self._parts(self.fine.box, smoother), (0, 1)):
            among = every(2, parity, box[axis])
            if among and live[parity]:
                first = among.start // 2
                parents = replaced(box, axis, range(first, first + len(among)))
                sources = {"weights": self.weights.at(parents), "coarse": coarse.at(parents)}
                constants = axis, parity, smoother is not None
                rows = fine.at(points := replaced(box, axis, among))
                sources |= {"fine": rows, "out": rows}
                kernels = bind_each(self._size, _prolonged, *constants, **sources)
                steps.append(self.fine.layered(kernels, points, HERE))
        return steps

    def _parts(self, box: Points, smoother: Settled | None) -> list[tuple[Points, Triple]]:
        """Split a box across the axis, and say whether each part's even and odd lines count."""
        other, parts = 3 - self.axis, [(box, (True, True))]
        if smoother and smoother.periods[self.axis - 1] == 2:
            period, parts = smoother.periods[other - 1], []
            for phase in range(period):
                even, odd = (along(self.axis, parity, along(other, phase)) for parity in (0, 1))
                live = not smoother.is_settled(even), not smoother.is_settled(odd)
                parts.append((replaced(box, other, every(period, phase, box[other])), live))
        return [(points, live) for points, live in parts if all(points)]


def _restricted(read: Reader, axis: int, live: Triple, i: int) -> Results:
    before, after = along(axis, -1), along(axis, 1)
    from_odd = weight(read, i, 1, before) * read("fine", i, before)
    from_odd += weight(read, i, 0, HERE) * read("fine", i, after)
    return {("out", i): read("fine", i) * live[0] + from_odd * live[1]}


def _prolonged(read: Reader, axis: int, parity: int, adds: bool, i: int) -> Results:
    value = read("coarse", i)
    if parity:
        upper = read("coarse", i, along(axis, 1))
        value = weight(read, i, 0, HERE) * value + weight(read, i, 1, HERE) * upper
    return {("out", i): value + read("fine", i) if adds else value}
