"""Interpolation along one axis, from a grid of half as many points, with weights from the matrix.

Each unknown is interpolated from its own kind, and restriction is the transpose. Linear
interpolation takes the even points for coarse ones. A fourth-order equation would charge for its
kinks, and gets a quadratic B-spline, whose coarse points lie between 2 I and 2 I + 1.

Weights lie on the coarse grid: point I has those of the fine points 2 I and 2 I + 1, and zeros if
there is none. So a periodic axis of odd length needs no case of its own here.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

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
    replaced,
)


class Scheme(NamedTuple):
    axis: int
    is_spline: bool

    @property
    def stored(self) -> int:
        """The number of weights for an unknown at a coarse point."""
        return 4 if self.is_spline else 2

    @property
    def children(self) -> range:
        """The fine points that coarse point 0 reaches."""
        return range(-1, 2 + self.is_spline)

    def parents(self, place: int) -> range:
        """Return the coarse points that reach a fine one."""
        return range((place - self.is_spline) // 2, (place + 1) // 2 + 1)

    def shares(self, read: Reader, unknown: int, place: int, at: Triple = HERE) -> dict[int, Term]:
        """Return a fine point's weights by its parents. `at` is its offset across the axis."""
        if len(parents := self.parents(place)) == 1:
            return {parents[0]: read.zero + 1}
        first = self.stored * unknown + 2 * (self.is_spline and place % 2)
        home = replaced(at, self.axis, place // 2)
        return {parent: read("weights", first + n, home) for n, parent in enumerate(parents)}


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
        self, fine: Space, coarse: Space, scheme: Scheme, pattern: Pattern, dtype: torch.dtype
    ) -> None:
        self.fine, self.coarse, self.scheme, self.axis = fine, coarse, scheme, scheme.axis
        self._size, reach = pattern.size, pattern.reach
        widths = replaced(reach, self.axis, (reach[self.axis] + scheme.is_spline) // 2 + 1)
        self.weights = coarse.planes(scheme.stored * self._size, widths, dtype)

    @property
    def nbytes(self) -> int:
        return self.weights.data.nbytes

    def restriction(self, fine: Planes, coarse: Planes, smoother: Settled | None) -> list[Step]:
        """Return the steps that set `coarse` from `fine`, which needs the children's ghosts.

        If `fine` is a smoother's residual, the lines that have none are not read.
        """
        steps = list(fine.exchanges)
        for points, live in self._parts(self.coarse.box, smoother):
            sources = {"weights": self.weights.at(points), "out": coarse.at(points)}
            rows = fine.at(doubled(points, self.axis))
            kernels = bind_each(self._size, _restricted, self.scheme, live, fine=rows, **sources)
            reach = along(self.axis, self.scheme.children[-1])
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
                constants = self.scheme, parity, smoother is not None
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


def _restricted(read: Reader, scheme: Scheme, live: Triple, i: int) -> Results:
    parts = (
        scheme.shares(read, i, child)[0] * read("fine", i, along(scheme.axis, child))
        for child in scheme.children
        if live[child % 2]
    )
    return {("out", i): read.total(parts)}


def _prolonged(read: Reader, scheme: Scheme, parity: int, adds: bool, i: int) -> Results:
    shares = scheme.shares(read, i, parity).items()
    value = read.total(share * read("coarse", i, along(scheme.axis, at)) for at, share in shares)
    return {("out", i): value + read("fine", i) if adds else value}
