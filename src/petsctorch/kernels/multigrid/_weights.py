"""Find an interpolation's weights from the matrix.

They are an odd point's solution when the coarse points on one side hold 1 and the others 0.
Under a line smoother its whole line is solved for. All other links across the axis are taken as if
they had no length. A spline's weights follow the matrix only at the grid's ends.
"""

from collections.abc import Callable

import torch

from petsctorch.codegen.terms import Term
from petsctorch.kernels.lines import LineSolver, row_kernels
from petsctorch.kernels.multigrid._formulas import Kernels, Reader, Results, bind, bind_each
from petsctorch.kernels.multigrid._interpolation import Interpolation, doubled
from petsctorch.kernels.multigrid._operator import Entries, Operator, Pattern
from petsctorch.kernels.multigrid._planes import (
    Points,
    Source,
    Triple,
    in_planes,
    replaced,
    shape_of,
)
from petsctorch.kernels.pages import allocate

# A row with no link along the axis still follows its neighbours, by this share of its other links.
_FAINT = 1e-10


def _with_odd_point(interpolation: Interpolation) -> Points:
    axis, box = interpolation.axis, interpolation.coarse.box
    stop = min(box[axis].stop, interpolation.fine.sizes[axis] // 2)
    return replaced(box, axis, range(box[axis].start, stop))


class PointWeighing:
    """Finds the weights from `fine`, whose ghosts are filled. Collective."""

    nbytes = 0

    def __init__(self, fine: Operator, interpolation: Interpolation) -> None:
        self._weights, self._kernels, axis = interpolation.weights, Kernels(), interpolation.axis
        space, is_narrow = fine.space, self._weights.data.dtype == torch.float32
        for parity in (0, 1) if interpolation.scheme.is_spline else (1,):
            points = _with_odd_point(interpolation) if parity else interpolation.coarse.box
            if not all(points):
                continue
            own, out = doubled(points, axis, parity), self._weights.at(points)
            sources = fine.at(own) | {"out": out}
            sources["onward"] = space.onward(axis, own[axis], parity)
            formula = _spline_point if interpolation.scheme.is_spline else _odd_point
            constants = fine.pattern, axis, parity, is_narrow
            self._kernels += bind_each(fine.pattern.size, formula, *constants, **sources)

    def __call__(self) -> None:
        self._kernels()
        self._weights.exchange()


class LineWeighing:
    """Finds the weights from `fine`, whose ghosts are filled. Collective."""

    def __init__(self, fine: Operator, interpolation: Interpolation) -> None:
        space, axis = fine.space, interpolation.axis
        self._weights, self._unknowns = interpolation.weights, []
        if not all(points := _with_odd_point(interpolation)):
            return
        odd, shape = doubled(points, axis, 1), shape_of(points)
        self._system = allocate((5, *shape), torch.float64, space.device)
        self._solver = LineSolver(shape, 2, 1, periodic=space.periodic[0])
        self._rows = None if space.periodic[0] else row_kernels(self._system)
        sources = fine.at(odd) | {
            "onward": space.onward(axis, odd[axis]),
            "out": in_planes(self._system),
        }
        results: dict[str, Source] = {
            "found": in_planes(self._system[3:]),
            "out": self._weights.at(points),
        }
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
    return _weights(read("found", 0), read("found", 1), i, is_narrow)


def _weights(lower: Term, upper: Term, i: int, is_narrow: bool) -> Results:
    if is_narrow:
        # Two that add up to 1 must still do so. An error is a leak, which grows fourfold a level.
        lower, both = ((w * 2**23 + 0.5).call("floor") * 2**-23 for w in (lower, lower + upper))
        upper = both - lower
    return {("out", 2 * i): lower, ("out", 2 * i + 1): upper}


class _Pulls:
    """How strongly an unknown follows its neighbours, and what `leak`s from it.

    Links of the wrong sign are left out, which keeps all weights between 0 and 1.
    """

    def __init__(self, read: Reader, pattern: Pattern, i: int) -> None:
        self._read, entries = read, Entries(read, pattern)
        others = [j for row, j in pattern.pairs if row == i != j]
        foreign = [(o, abs(link)) for j in others for o, link in entries.links(i, j).items()]
        self.size, self.leak = read.total(magnitude for _, magnitude in foreign), read.zero
        if i in pattern.passive:
            # Nothing tells how it varies, but for the cells that it cannot reach.
            self._pulls = [(offset, magnitude > 0) for offset, magnitude in foreign]
            self.size = self.size > 0 if foreign else self.size + 1
            return
        own, sign = entries.links(i, i), (entries.centre(i, i) < 0).where(-1.0, 1.0)
        self._pulls = [(offset, -sign * link) for offset, link in own.items()]
        self.size += read.total(map(abs, own.values()))
        # What a reaction takes from one unknown it may give to another, so that is no leak.
        if (i, i) not in pattern.local_pairs:
            self.leak = (sign * entries.sum(i, i)).call("maximum", 0.0)

    def total(self, counts: Callable[[Triple], bool]) -> Term:
        return self._read.total(pull for at, pull in self._pulls if counts(at)).call("maximum", 0.0)

    def across(self, axis: int) -> tuple[Term, Term]:
        """Return the pulls of the lower and the upper coarse point."""
        lower, upper = self.total(lambda at: at[axis] < 0), self.total(lambda at: at[axis] > 0)
        return lower + _FAINT * self.size, upper + _FAINT * self.size * self._read("onward")


def _odd_line(read: Reader, pattern: Pattern, axis: int, i: int) -> Results:
    """Return an M-matrix along the line, and the pulls of its two neighbours."""
    pulls = _Pulls(read, pattern, i)
    behind = pulls.total(lambda at: at[0] < 0 and not at[axis])
    ahead = pulls.total(lambda at: at[0] > 0 and not at[axis])
    lower, upper = pulls.across(axis)
    diagonal = (pulls.size > 0).where(behind + ahead + lower + upper + pulls.leak, 1.0)
    terms = -behind, diagonal, -ahead, lower, upper
    return {("out", plane): term for plane, term in enumerate(terms)}


def _odd_point(
    read: Reader, pattern: Pattern, axis: int, _: int, is_narrow: bool, i: int
) -> Results:
    pulls = _Pulls(read, pattern, i)
    lower, upper = pulls.across(axis)
    # Beside a wall that runs along the axis, the neighbours leak too. Only a penalty counts there.
    is_between = lower.call("minimum", upper) > 2 * _FAINT * pulls.size
    leak = is_between.where((pulls.leak - 2 * pulls.size).call("maximum", 0.0), pulls.leak)
    whole = (pulls.size > 0).where(lower + upper + leak, 1.0)
    return _weights(lower / whole, upper / whole, i, is_narrow)


def _spline_point(
    read: Reader, pattern: Pattern, axis: int, parity: int, is_narrow: bool, i: int
) -> Results:
    """A spline is mirrored at a wall, and changes its sign there if the wall holds the unknown."""
    pulls = _Pulls(read, pattern, i)
    inward = pulls.across(axis)[1 - parity]
    held = (pulls.leak < inward).where(pulls.leak / inward, 1.0)
    far = 0.25 * read("onward")
    near = read("onward").where(0.75, 1 - held / 2)
    lower, upper = (near, far) if parity else (far, near)
    return _weights(lower, upper, 2 * i + parity, is_narrow)
