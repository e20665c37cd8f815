"""Tell a level that points can smooth from one that needs lines.

Each trait that defeats a point smoother is allowed in some share of the rows. No test depends on
the scale of a row, so rows of boundary conditions pass in any units.
"""

import functools
import math
from collections.abc import Iterable

import torch

from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Kernels, Reader, Results, bind_each
from petsctorch.kernels.multigrid._operator import Entries, Operator, Pattern
from petsctorch.kernels.multigrid._planes import (
    HERE,
    Points,
    Space,
    Triple,
    along,
    every,
    in_planes,
    replaced,
    shape_of,
)
from petsctorch.kernels.pages import allocate

# Each is a limit, and the share of the rows that may pass it.
_ANISOTROPY, _BARRIER, _JUMP = (4.5, 0.04), (300, 1e-4), (1e4, 2e-3)
_PAIR, _FLOW, _CROSS_LINKS = (20, 2e-3), (0.5, 0.02), (0.05, 0.05)
# A row whose sum is this share of its diagonal is solved by any smoother.
_DOMINANT = 0.3
_CANCELLED = 0.01
# One kernel holds a point's whole rows, and compiles slowly beyond so many entries.
_MOST_ENTRIES = 400
_STRIDES = {1: 5, 2: 13}


def may_smooth_by_points(operator: Operator) -> bool:
    """Say whether the grid and the pattern allow it."""
    pattern, axes = operator.pattern, operator.space.axes
    return (
        len(axes) > 1
        and 0 in axes
        and max(operator.space.sizes) > 2  # or the next level would have no links
        and len(pattern.links) + pattern.size**2 <= _MOST_ENTRIES
        and all(pattern.reach[axis] for axis in axes)
        and not any(key.row in pattern.passive for key in pattern.links)
    )


def harshness(operator: Operator) -> float:
    """Return this rank's part of a number that is below 1 for a mild level. Needs the ghosts."""
    parts, rows = operator.remembered(_samples)
    for kernels, _ in parts:
        kernels()
    return sum(float(scores.sum()) for _, scores in parts) / rows


def _samples(operator: Operator) -> tuple[list[tuple[Kernels, torch.Tensor]], int]:
    """Return this rank's kernels with their scores, and the points that all ranks sample."""
    space, pattern, parts = operator.space, operator.pattern, []
    for box in filter(all, _sampled(space, space.box)):
        scores = allocate((pattern.size, *shape_of(box)), torch.float32, space.device)
        sources = operator.at(box) | {"out": in_planes(scores)}
        parts.append((bind_each(pattern.size, _score, pattern, space.axes, **sources), scores))
    whole = _sampled(space, tuple(map(range, space.sizes)))
    return parts, sum(math.prod(shape_of(box)) for box in whole)


def _sampled(space: Space, box: Points) -> list[Points]:
    """In 3D these are planes across y and z, which meet any layer that merging would lose."""
    across = space.axes[:-1]
    stride = _STRIDES[len(across)]
    if min(space.sizes[axis] for axis in across) < 2 * stride:
        return [box]
    return [replaced(box, axis, every(stride, stride // 2, box[axis])) for axis in across]


def _largest(terms: Iterable[Term]) -> Term:
    return functools.reduce(lambda a, b: a.call("maximum", b), terms)


class _Row:
    """How strongly a row follows the points below and above along each axis, and both at most.

    Links of the diagonal's sign are no ties: coarsening makes them of any term on the diagonal.
    """

    def __init__(self, read: Reader, entries: Entries, axes: Triple, i: int, at: Triple) -> None:
        links = entries.links(i, i, at)
        sign = (entries.sum(i, i, at) < read.total(links.values())).where(1.0, -1.0)

        def tie(axis: int, side: int) -> Term:
            some = [link for offset, link in links.items() if offset[axis] * side > 0]
            net = sign * read.total(some)
            return (net > _CANCELLED * read.total(map(abs, some))).where(net, 0.0)

        self.sides = {axis: [tie(axis, -1), tie(axis, 1)] for axis in axes}
        self.all = [side for pair in self.sides.values() for side in pair]
        self.tie = _largest(lower.call("minimum", upper) for lower, upper in self.sides.values())

    def hangs_on(self, axis: int, upwards: bool) -> Term:
        side = self.sides[axis][upwards]
        return side > _PAIR[0] * (sum(self.all) - side)

    def is_one_way(self, axis: int) -> Term:
        lower, upper = self.sides[axis]
        return abs(lower - upper) * len(self.sides) > _FLOW[0] * sum(self.all)


def _score(read: Reader, pattern: Pattern, axes: Triple, i: int) -> Results:
    if i in pattern.passive:
        return {("out", i): read.zero}
    entries = Entries(read, pattern)
    own = _Row(read, entries, axes, i, HERE)
    nexts = {axis: _Row(read, entries, axes, i, along(axis, 1)) for axis in axes}
    traits = []
    for limit, share in (_ANISOTROPY, _BARRIER):
        # Weak for both its points. At a jump, one of them has no stronger links.
        are_weak = (
            (limit * own.sides[axis][1] < own.tie) * (limit * row.sides[axis][0] < row.tie)
            for axis, row in nexts.items()
        )
        traits.append((_largest(are_weak), share))
    strongest = _largest(own.all) / _JUMP[0]
    traits.append((_largest((side > 0) * (side < strongest) for side in own.all), _JUMP[1]))
    # Two points that follow only each other, as in two thin layers, stall a point smoother.
    pairs = (own.hangs_on(axis, True) * row.hangs_on(axis, False) for axis, row in nexts.items())
    traits.append((_largest(pairs), _PAIR[1]))
    # Unlike a wall or a jump, a flow favours the same side at two points in a row.
    flows = (
        own.is_one_way(axis) * row.is_one_way(axis) * _is_skew(own, row, axis)
        for axis, row in nexts.items()
    )
    traits.append((_largest(flows), _FLOW[1]))
    both_ways = (_across(read, entries, i, j) * _across(read, entries, j, i) for j in range(i))
    score = read.total(holds / share for holds, share in traits)
    if (i, i) not in pattern.local_pairs:
        score *= entries.sum(i, i) / entries.centre(i, i) < _DOMINANT
    return {("out", i): score + (read.total(both_ways) > _CROSS_LINKS[0]) / _CROSS_LINKS[1]}


def _is_skew(own: _Row, following: _Row, axis: int) -> Term:
    forth, back = own.sides[axis][1], following.sides[axis][0]
    return abs(forth - back) > _FLOW[0] * (forth + back)


def _across(read: Reader, entries: Entries, i: int, j: int) -> Term:
    return read.total(map(abs, entries.links(i, j).values())) / abs(entries.centre(i, i))
