"""Interpolation from every second point along one axis, with weights that follow the matrix.

The even points are the coarse ones. An odd line's weights are its solution when the line on one
side holds 1 and that on the other 0. Links along the third axis are taken as if they had no length.
Each unknown is interpolated from its own kind, and restriction is the transpose.

Weights lie on the coarse grid: point I has those of the fine point 2 I + 1, and zeros if there is
none. So a periodic axis of odd length needs no case of its own here.
"""

import itertools
from typing import Protocol

import torch

from petsctorch.codegen.terms import Term
from petsctorch.kernels.lines import LineSolver, row_kernels
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind, bind_each
from petsctorch.kernels.multigrid._operator import Entries, Operator, Pattern
from petsctorch.kernels.multigrid._planes import (
    HERE,
    Planes,
    Points,
    Space,
    Step,
    Triple,
    along,
    every,
    in_planes,
    replaced,
    shape_of,
)
from petsctorch.kernels.pages import allocate

# A row with no link along the axis still follows its neighbours, by this share of its other links.
_FAINT = 1e-10


def weight(read: Reader, unknown: int, side: int, at: Triple) -> Term:
    """Return the weight of the lower (0) or upper (1) neighbour in the odd point after `at`."""
    return read("weights", 2 * unknown + side, at)


def doubled(points: Points, axis: int, plus: int = 0) -> Points:
    """Return the fine points 2 I + `plus` for the coarse points I."""
    coarse = points[axis]
    return replaced(points, axis, range(2 * coarse.start + plus, 2 * coarse.stop + plus - 1, 2))


class Settled(Protocol):
    """What an interpolation asks of the Smoother on its fine grid."""

    periods: list[int]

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

    def restriction(self, fine: Planes, coarse: Planes, smoother: Settled | None) -> list[Step]:
        """Return the steps that set `coarse` from `fine`, which needs one ghost.

        If `fine` is a smoother's residual, the lines that have none are not read.
        """
        steps = list(fine.exchanges)
        for points, live in self._parts(self.coarse.box, smoother):
            sources = {"weights": self.weights.at(points), "out": coarse.at(points)}
            rows = fine.at(doubled(points, self.axis))
            steps.append(bind_each(self._size, _restricted, self.axis, live, fine=rows, **sources))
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
                rows = fine.at(replaced(box, axis, among))
                steps.append(
                    bind_each(self._size, _prolonged, *constants, fine=rows, out=rows, **sources)
                )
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


class Weighing:
    """Finds an interpolation's weights from `fine`, whose ghosts are filled. Collective."""

    def __init__(self, fine: Operator, interpolation: Interpolation) -> None:
        space, axis, box = fine.space, interpolation.axis, interpolation.coarse.box
        self._weights, self._unknowns = interpolation.weights, []
        with_odd_point = range(box[axis].start, min(box[axis].stop, space.sizes[axis] // 2))
        if not all(points := replaced(box, axis, with_odd_point)):
            return
        odd, shape = doubled(points, axis, 1), shape_of(points)
        onward = torch.arange(odd[axis].start + 1, odd[axis].stop + 1, 2, device=space.device)
        onward = ((onward < space.sizes[axis]) | space.periodic[axis]).double()
        self._system = allocate((5, *shape), torch.float64, space.device)
        self._solver = LineSolver(shape, 2, 1, periodic=space.periodic[0])
        self._rows = None if space.periodic[0] else row_kernels(self._system)
        sources = fine.at(odd) | {
            "onward": in_planes(onward.view(1, -1, *(1,) * axis)),
            "out": in_planes(self._system),
        }
        results = {"found": in_planes(self._system[3:]), "out": self._weights.at(points)}
        is_narrow = self._weights.data.dtype == torch.float32
        self._unknowns = [
            (
                bind(_odd_line, fine.pattern, axis, i, **sources),
                bind(_stored, i, is_narrow, **results),
            )
            for i in range(fine.pattern.size)
        ]

    @property
    def nbytes(self) -> int:
        return self._system.nbytes + self._solver.nbytes if self._unknowns else 0

    def __call__(self) -> None:
        for write_system, store in self._unknowns:
            write_system()
            self._solve()
            store()
        self._weights.exchange()

    def _solve(self) -> None:
        """The lines are diagonally dominant, and cannot fail."""
        lower, diagonal, upper, *sides = self._system
        if self._rows:
            self._rows.factor_rows(lower, diagonal, upper, diagonal)
            for side in sides:
                self._rows.RowSolve(lower, diagonal, upper, side)()
        else:
            self._solver.factor(lower, diagonal, upper)
            self._solver.join()
            both = self._system[3:].flatten(1).T
            self._solver.solve(both, both, False)


def _stored(read: Reader, i: int, is_narrow: bool) -> Results:
    lower, upper = read("found", 0), read("found", 1)
    if is_narrow:
        # Two that add up to 1 must still do so. An error is a leak, which grows fourfold a level.
        lower, both = ((w * 2**23 + 0.5).call("floor") * 2**-23 for w in (lower, lower + upper))
        upper = both - lower
    return {("out", 2 * i): lower, ("out", 2 * i + 1): upper}


def _odd_line(read: Reader, pattern: Pattern, axis: int, i: int) -> Results:
    """Return an M-matrix along the line, and the pulls of its two neighbours.

    Links of the wrong sign are left out, which keeps all weights between 0 and 1.
    """
    entries = Entries(read, pattern)
    others = [j for row, j in pattern.pairs if row == i != j]
    foreign = [(o, abs(link)) for j in others for o, link in entries.links(i, j).items()]
    size = read.total(magnitude for _, magnitude in foreign)
    leak = read.zero
    if i not in pattern.passive:
        own = entries.links(i, i)
        sign = (entries.centre(i, i) < 0).where(-1.0, 1.0)
        pulls = [(offset, -sign * link) for offset, link in own.items()]
        size += read.total(map(abs, own.values()))
        # What a reaction takes from one unknown it may give to another, so that is no leak.
        if (i, i) not in pattern.local_pairs:
            leak = (sign * entries.sum(i, i)).call("maximum", 0.0)
    else:
        # Nothing tells how it varies, but for the cells that it cannot reach.
        pulls = [(offset, magnitude > 0) for offset, magnitude in foreign]
        size = size > 0 if foreign else size + 1

    def pull(direction: int, side: int) -> Term:
        chosen = (p for o, p in pulls if o[direction] * side > 0 and (direction or not o[axis]))
        return read.total(chosen).call("maximum", 0.0)

    behind, ahead = pull(0, -1), pull(0, 1)
    lower = pull(axis, -1) + _FAINT * size
    upper = pull(axis, 1) + _FAINT * size * read("onward")
    diagonal = (size > 0).where(behind + ahead + lower + upper + leak, 1.0)
    terms = -behind, diagonal, -ahead, lower, upper
    return {("out", plane): term for plane, term in enumerate(terms)}
