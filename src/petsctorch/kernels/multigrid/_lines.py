"""The solve with some of a level's lines, by the block-tridiagonal kernels.

A stencil that reaches further than one point along the lines becomes tridiagonal when points are
taken in groups. Idle points at both ends fill the groups.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.lines import LineSolver
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import HERE, Points, Source, every, replaced, shape_of
from petsctorch.kernels.pages import allocate

# Each round pins one more singular stretch of every line.
_MOST_ROUNDS = 32


class Pins(NamedTuple):
    """How to solve with singular lines: by adding `sizes` to the diagonal at one point.

    That gives an exact solution whenever there is one.
    """

    sizes: Tensor  # (unknowns,)
    always: list[int]  # unknowns to pin even if the lines can be factored


class Lines:
    """The lines at `points`. `solve` works in place on `values`, which `source` views."""

    def __init__(self, operator: Operator, points: Points, scratch: Tensor) -> None:
        self.points, self._size = points, operator.pattern.size
        length = len(points[0])
        self.group, self.lead, padded = grouping(operator)
        self.shape = (*shape_of(points)[:2], padded // self.group)
        narrow = operator.links.data.dtype == torch.float32
        self.solver = LineSolver(
            *(self.shape, 2, self.group * self._size),
            periodic=operator.space.periodic[0],
            precision="single" if narrow else "full",
        )
        whole = scratch[: self.solver.lines.points * self.solver.size]
        self._rows, by_point = whole, whole.view(*self.shape[:2], padded, self._size)
        real = by_point[:, :, self.lead : self.lead + length]
        self.source: Source = lambda unknown, _: real[..., unknown]
        ends = by_point[:, :, : self.lead], by_point[:, :, self.lead + length :]
        self._idle = [end for end in ends if end.numel()]

    def solve(self, transpose: bool) -> None:
        for end in self._idle:
            end.zero_()
        self.solver.solve(self._rows, self._rows, transpose)


def grouping(operator: Operator) -> tuple[int, int, int]:
    """Return the points in a group, the idle ones before a line, and its length with all those."""
    length, links = operator.space.sizes[0], operator.pattern.links
    reach = max((abs(key.offset[0]) for key in links if not any(key.offset[1:])), default=1)
    for group in itertools.count(reach):
        idle = -length % group
        # A ring's links must not jump over its first or last group.
        if not operator.space.periodic[0] or group - (idle + 1) // 2 >= reach or group >= length:
            return group, idle // 2, length + idle
    raise AssertionError


class LineBlocks:
    """Factors the lines of a level's colours, through one set of float64 blocks."""

    def __init__(self, operator: Operator, colours: list[Lines]) -> None:
        self._operator, self._colours, self._blocks, self._writers = operator, colours, [], []
        if not colours:
            return
        pattern, group = operator.pattern, colours[0].group
        size = group * pattern.size
        self._is_full = group > 1 or any(
            key.row != key.column and not any(key.offset[1:]) for key in pattern.links
        )
        coupling = (size, size) if self._is_full else (size,)
        most = max(lines.solver.lines.points for lines in colours)
        self._blocks = [
            allocate((most, *block), torch.float64, operator.space.device)
            for block in (coupling, (size, size), coupling)
        ]
        self._is_dense = size == 1
        self._writers = [self._writers_for(lines) for lines in colours]

    @property
    def nbytes(self) -> int:
        return sum(blocks.nbytes for blocks in self._blocks)

    def factor(self, pins: Pins | None) -> tuple[int, ...] | None:
        """Return a point at which a line is singular, if `pins` do not mend them all."""
        for lines, writers in zip(self._colours, self._writers, strict=True):
            lower, diagonal, upper = blocks = self._blocks_of(lines)
            if not self._is_dense:
                self._clear(lines, blocks)
            for write in writers:
                write()
            diagonals = diagonal.diagonal(dim1=-2, dim2=-1).view(-1, lines.group, len(self._sizes))
            if pins and pins.always:
                strength = (lower.abs() + upper.abs()).reshape(len(diagonals), -1).sum(1)
                diagonals[strength.argmax(), lines.lead, pins.always] += pins.sizes[pins.always]
            for _ in range(_MOST_ROUNDS):
                failed = lines.solver.factor(*blocks)
                whole = lines.solver.join()
                failed = failed if len(failed) else whole
                if not len(failed) or pins is None:
                    break
                diagonals[failed] += pins.sizes
            if len(failed):
                v, u, group = map(int, torch.unravel_index(failed.min(), lines.shape))
                at = max(group * lines.group - lines.lead, 0)
                return at, lines.points[1][u], lines.points[2][v]
        return None

    @property
    def _sizes(self) -> range:
        return range(self._operator.pattern.size)

    def _blocks_of(self, lines: Lines) -> list[Tensor]:
        count = lines.solver.lines.points
        return [blocks[:count].unflatten(0, lines.shape) for blocks in self._blocks]

    def _clear(self, lines: Lines, blocks: list[Tensor]) -> None:
        """Leave zeros where the pattern has no entry, and ones for the idle points."""
        for some in blocks:
            some.zero_()
        if lines.group > 1:
            blocks[1][:, :, [0, -1]] = torch.eye(lines.solver.size).to(blocks[1])

    def _writers_for(self, lines: Lines) -> list:
        length, group, lead = len(lines.points[0]), lines.group, lines.lead
        blocks, writers = [some.flatten(3) for some in self._blocks_of(lines)], []
        for points, steps in self._stretches(length, group, lead):
            first, place = divmod(points.start + lead, group)
            sources = {
                name: _entries_of(some[:, :, first : first + len(points)])
                for name, some in zip(_SIDES, blocks, strict=True)
            }
            sources |= self._operator.at(replaced(lines.points, 0, points))
            constants = self._operator.pattern, group, place, steps, self._is_full
            writers.append(bind(_line_rows, *constants, **sources))
        return writers

    def _stretches(self, length: int, group: int, lead: int) -> list[tuple[range, tuple[int, ...]]]:
        """Return evenly spaced points of a line, and how far apart their neighbours lie.

        That is for the offsets from −group to group; across a ring's ends come the idle points.
        """
        idle = -length % group if self._operator.space.periodic[0] else 0
        offsets = range(-group, group + 1)
        regular = range(group, max(length - group, group)) if idle else range(length)
        found = [(every(group, phase, regular), tuple(offsets)) for phase in range(group)]
        for point in {*range(length)[:group], *range(length)[-group:]} if idle else ():
            steps = tuple(offset + (point + offset) // length * idle for offset in offsets)
            found.append((range(point, point + 1), steps))
        return [(points, steps) for points, steps in found if points]


_SIDES = "lower", "diagonal", "upper"


def _entries_of(blocks: Tensor) -> Source:
    return lambda entry, _: blocks[..., entry]


def _line_rows(
    read: Reader, pattern: Pattern, group: int, place: int, steps: tuple[int, ...], is_full: bool
) -> Results:
    """Return the rows of the point that has `place` in its group."""
    entries, n = Entries(read, pattern), pattern.size
    values = {Key(HERE, *pair): entries.centre(*pair) for pair in pattern.pairs}
    values |= {key: entries.link(key) for key in pattern.links if not any(key.offset[1:])}
    results = {(side, 0): read.zero for side in _SIDES} if group * n == 1 else {}
    for (offset, i, j), value in values.items():
        side, other = divmod(place + steps[group + offset[0]], group)
        entry = (place * n + i) * group * n + other * n + j if is_full or not side else i
        results[_SIDES[side + 1], entry] = value
    return results
