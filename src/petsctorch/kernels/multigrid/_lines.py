"""The solve with the lines of one colour, by the kernels of `kernels.lines`.

A stencil that reaches further than one point along the lines becomes tridiagonal when points are
taken in groups. Idle points at both ends fill the groups.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.lines import LineSolver, row_kernels
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import (
    HERE,
    Points,
    Source,
    Step,
    Triple,
    along,
    every,
    in_planes,
    replaced,
    shape_of,
)
from petsctorch.kernels.pages import allocate

# Each round pins one more singular stretch of every line.
_MOST_ROUNDS = 32
_SIDES = "lower", "diagonal", "upper"
_BEHIND, _AHEAD = (Key(along(0, side), 0, 0) for side in (-1, 1))


class Pins(NamedTuple):
    """How to solve with singular lines: by adding `sizes` to the diagonal at one point.

    That gives an exact solution whenever there is one.
    """

    sizes: Tensor  # (unknowns,)
    always: list[int]  # unknowns to pin even if the lines can be factored


class Grouping(NamedTuple):
    points: int  # in a group
    lead: int  # the idle points before a line
    length: int  # of a line with all its idle points

    @classmethod
    def of(cls, operator: Operator) -> "Grouping":
        length, links = operator.space.sizes[0], operator.pattern.links
        reach = max((abs(key.offset[0]) for key in links if not any(key.offset[1:])), default=1)
        for group in itertools.count(reach):
            idle = -length % group
            # A ring's links must not jump over its first or last group.
            if (
                group - (idle + 1) // 2 >= reach
                or group >= length
                or not operator.space.periodic[0]
            ):
                break
        return cls(group, idle // 2, length + idle)


def has_plain_rows(operator: Operator) -> bool:
    """Say whether the lines are scalar, open and tridiagonal, on a back end with row kernels."""
    own = {key for key in operator.pattern.links if not any(key.offset[1:])}
    is_plain = own == {_BEHIND, _AHEAD} and operator.pattern.size == 1
    return is_plain and not operator.space.periodic[0] and bool(row_kernels(operator.sums.data))


class Lines:
    """The lines at `points`. They are solved in place on `values`, which `source` views.

    Args:
        values: (v, u, padded length, unknowns). Contiguous, unless the level `has_plain_rows`.
    """

    def __init__(self, operator: Operator, points: Points, values: Tensor) -> None:
        self.points, self._operator, self._values = points, operator, values
        self._grouping = _, lead, _ = Grouping.of(operator)
        before, real, after = values.tensor_split([lead, lead + len(points[0])], 2)
        self.source: Source = in_planes(real.unbind(-1))
        self._idle = [end for end in (before, after) if end.numel()]
        self._rows = _Rows(operator, points, real[..., 0]) if has_plain_rows(operator) else None
        self._solver: LineSolver | None = None
        self._blocks: _Blocks | None = None
        self._solves: dict[bool, Step] = {}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._rows, self._solver, self._blocks) if part)

    def factor(self, pins: Pins | None, *, keep: bool) -> Triple | None:
        """Return a point at which a line is singular, if `pins` do not mend them all.

        With `keep`, the work space stays for the next call. `values` is overwritten.
        """
        self._solves = {}
        if self._rows and not (pins and pins.always) and self._rows.factor():
            self._solver = self._blocks = None
            return None
        blocks = self._blocks or _Blocks(self._operator, self.points, self._grouping)
        self._blocks, size = blocks if keep else None, self._operator.pattern.size
        self._solver = solver = self._solver or LineSolver(
            *(blocks.shape, 2, self._grouping.points * size),
            periodic=self._operator.space.periodic[0],
            precision="single" if self._operator.links.data.dtype == torch.float32 else "full",
        )
        lower, diagonal, upper = blocks.filled()
        diagonals = diagonal.diagonal(dim1=-2, dim2=-1).view(-1, self._grouping.points, size)
        if pins and pins.always:
            strongest = (lower.abs() + upper.abs()).reshape(len(diagonals), -1).sum(1).argmax()
            diagonals[strongest, self._grouping.lead, pins.always] += pins.sizes[pins.always]
        for _ in range(_MOST_ROUNDS if pins else 1):
            failed, whole = solver.factor(lower, diagonal, upper), solver.join()
            if not len(failed := failed if len(failed) else whole):
                return None
            diagonals[failed] += pins.sizes if pins else 0
        v, u, group = map(int, torch.unravel_index(failed.min(), blocks.shape))
        at = max(group * self._grouping.points - self._grouping.lead, 0)
        return at, self.points[1][u], self.points[2][v]

    @property
    def is_by_rows(self) -> bool:
        """Whether the row kernels solve them. Only `factor` changes that."""
        return self._solver is None

    def solving(self, transpose: bool) -> Step:
        """Return the step that solves, for as long as `is_by_rows` stays the same."""
        if self._rows and self.is_by_rows:
            return self._operator.space.layered([self._rows.solves[transpose]], self.points, HERE)
        return functools.partial(self._solve, transpose)

    def _solve(self, transpose: bool) -> None:
        assert self._solver is not None
        for end in self._idle:
            end.zero_()
        if self._values.is_contiguous():
            if transpose not in self._solves:
                self._solves[transpose] = self._solver.in_place(self._values.view(-1), transpose)
            self._solves[transpose]()
        else:
            packed = self._values.flatten().clone()
            self._solver.solve(packed, packed, transpose)
            self._values.copy_(packed.view(self._values.shape))


class _Rows:
    """Plain lines, whose couplings are read from the operator itself."""

    def __init__(self, operator: Operator, points: Points, values: Tensor) -> None:
        self._kernels, self._values = row_kernels(values), values
        assert self._kernels is not None
        sources = operator.at(points)
        self._write_diagonal = bind(_centre, operator.pattern, out=in_planes([values]), **sources)
        self._inverses = allocate(values.shape, operator.links.data.dtype, values.device)
        self.nbytes = self._inverses.nbytes

        def couplings(transpose: bool) -> list[Tensor]:
            places = (operator.pattern.place_of(key, transpose) for key in (_BEHIND, _AHEAD))
            return [sources["links"](*place) for place in places if place]

        self._lower, self._upper = couplings(False)
        self.solves = [
            self._kernels.RowSolve(lower, self._inverses, upper, values)
            for lower, upper in map(couplings, (False, True))
        ]

    def factor(self) -> bool:
        assert self._kernels is not None
        self._write_diagonal()
        return self._kernels.factor_rows(self._lower, self._values, self._upper, self._inverses)


def _centre(read: Reader, pattern: Pattern) -> Results:
    return {("out", 0): Entries(read, pattern).centre(0, 0)}


class _Blocks:
    """The coefficients that a LineSolver takes, in float64."""

    def __init__(self, operator: Operator, points: Points, grouping: Grouping) -> None:
        pattern, (group, lead, padded) = operator.pattern, grouping
        self.shape, size = (*shape_of(points)[:2], padded // group), group * pattern.size
        is_full = group > 1 or any(
            key.row != key.column and not any(key.offset[1:]) for key in pattern.links
        )
        coupling = (size, size) if is_full else (size,)
        self._blocks = [
            allocate((*self.shape, *block), torch.float64, operator.space.device)
            for block in (coupling, (size, size), coupling)
        ]
        self.nbytes = sum(blocks.nbytes for blocks in self._blocks)
        # Pins change the diagonal blocks, but only entries that are written again, or idle ones.
        for blocks in self._blocks:
            blocks.zero_()
        self._blocks[1][:, :, [0, -1]] = torch.eye(size).to(self._blocks[1])
        self._writers = []
        for stretch, steps in _stretches(len(points[0]), group, operator.space.periodic[0]):
            first, place = divmod(stretch.start + lead, group)
            sources = {
                name: functools.partial(
                    _entry, blocks.flatten(3)[:, :, first:][:, :, : len(stretch)]
                )
                for name, blocks in zip(_SIDES, self._blocks, strict=True)
            }
            constants = pattern, group, place, steps, is_full
            rows = operator.at(replaced(points, 0, stretch))
            self._writers.append(bind(_line_rows, *constants, **sources, **rows))

    def filled(self) -> list[Tensor]:
        for write in self._writers:
            write()
        return self._blocks


def _entry(blocks: Tensor, entry: int, _: Triple) -> Tensor:
    return blocks[..., entry]


def _stretches(length: int, group: int, is_ring: bool) -> list[tuple[range, tuple[int, ...]]]:
    """Return evenly spaced points of a line, and how far apart their neighbours lie.

    That is for the offsets from −group to group; across a ring's ends come the idle points.
    """
    idle, offsets = -length % group * is_ring, range(-group, group + 1)
    regular = range(group, max(length - group, group)) if idle else range(length)
    found = [(every(group, phase, regular), tuple(offsets)) for phase in range(group)]
    for point in {*range(length)[:group], *range(length)[-group:]} if idle else ():
        steps = tuple(offset + (point + offset) // length * idle for offset in offsets)
        found.append((range(point, point + 1), steps))
    return [(points, steps) for points, steps in found if points]


def _line_rows(
    read: Reader, pattern: Pattern, group: int, place: int, steps: tuple[int, ...], is_full: bool
) -> Results:
    """Return the rows of the point that has `place` in its group."""
    entries, n, results = Entries(read, pattern), pattern.size, {}
    values = {Key(HERE, *pair): entries.centre(*pair) for pair in pattern.pairs}
    values |= {key: entries.link(key) for key in pattern.links if not any(key.offset[1:])}
    for (offset, i, j), value in values.items():
        side, other = divmod(place + steps[group + offset[0]], group)
        entry = (place * n + i) * group * n + other * n + j if is_full or not side else i
        results[_SIDES[side + 1], entry] = value
    return results
