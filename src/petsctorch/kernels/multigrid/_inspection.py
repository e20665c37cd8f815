"""What the set-up asks about a matrix: its range, its symmetry, and its strong axes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from petsctorch.codegen.program import FLAG
from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind_each
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import Triple, along, every, in_planes, shape_of

# Leaves float32 room for a row's weak links, and for the growth of coarse rows.
_NARROW_RANGE = 1e24
_STEEPEST = 2e6
# Two roundings of float32.
_ASYMMETRY = 3e-7
_SAMPLED_POINTS, _FEWEST_LINES = 10_000, 9
# A count, and then the numbers of Strengths.
_SAMPLED = 10
_FLOATING = 1e-10


def unfit_point(operator: Operator) -> Triple | None:
    """Return a point of this rank with a row that is zero, not finite, or out of float32's range.

    The last counts only if the links are stored in that.
    """
    box = operator.space.box
    most = _NARROW_RANGE if operator.links.data.dtype == torch.float32 else math.inf
    if not operator.holds_anywhere(_is_unfit, most, FLAG):
        return None
    size = operator.pattern.size
    marks = operator.sums.data.new_empty((size, *shape_of(box)))
    sources = operator.at(box) | {"out": in_planes(marks)}
    bind_each(size, _is_unfit, operator.pattern, most, "out", **sources)()
    place = torch.unravel_index(marks.argmax(), marks.shape)
    return tuple(among[int(at)] for among, at in zip(box, place[:0:-1], strict=True))


def _is_unfit(read: Reader, pattern: Pattern, most: float, name: str, i: int) -> Results:
    entries = Entries(read, pattern)
    terms = [entries.link(key) for key in pattern.links if key.row == i]
    terms += [entries.sum(*pair) for pair in pattern.pairs if pair[0] == i]
    size = read.total(map(abs, terms))
    return {(name, i): 1 - (size > 1 / most) * (size < most)}


def has_steep_jumps(operator: Operator) -> bool:
    """Say whether float32 could lose a weak link beside the next point's, once they are coarsened.

    The ghosts must be filled.
    """
    return operator.holds_anywhere(_is_steep)


def _is_steep(read: Reader, pattern: Pattern, i: int) -> Results:
    entries, faults = Entries(read, pattern), []
    for ahead, axis in itertools.product(range(3), repeat=2):
        if pattern.reach[axis]:
            key = Key(along(ahead, 1), i, i)
            own, other = abs(entries.link(key)), abs(entries.link(key, along(axis, 1)))
            weak, stiff = own.call("minimum", other), own.call("maximum", other)
            faults.append((weak > 0) * (stiff > _STEEPEST * weak))
    return {(FLAG, 0): read.total(faults)}


def has_symmetric_links(operator: Operator) -> bool:
    """Say whether this rank's rows are symmetric, reactions aside. The ghosts must be filled."""
    pattern = operator.pattern
    if set(pattern.links) != {key.mirrored for key in pattern.links}:
        return False
    return not (pattern.links and operator.holds_anywhere(_is_skew))


def _is_skew(read: Reader, pattern: Pattern, i: int) -> Results:
    entries, faults = Entries(read, pattern), []
    for key in pattern.links:
        if key.row == i and key < key.mirrored:
            link = entries.link(key)
            faults.append(abs(link - entries.link(key, transpose=True)) > _ASYMMETRY * abs(link))
    for j in range(i + 1, pattern.size):
        if pattern.offsets.get((i, j)):
            links = [*entries.links(i, j).values(), *entries.links(j, i).values()]
            size = read.total(map(abs, [entries.sum(i, j), *links]))
            faults.append(abs(entries.centre(i, j) - entries.centre(j, i)) > _ASYMMETRY * size)
    return {(FLAG, 0): read.total(faults)}


class Strengths(NamedTuple):
    """Means over a sample of a level's rows."""

    shares: list[float]  # of each axis in a row's links
    dominance: list[float]  # their eighth powers, which count where one axis has nearly all
    roughness: float  # how unequal the links to opposite lines are, from 0 to 1
    wrong_signs: float  # the share of the links across lines that have the diagonal's sign
    sizes: Tensor  # minus the sum of each unknown's links


class Survey:
    """Samples the same lines on any number of ranks. A folded matrix needs its ghosts."""

    def __init__(self, operator: Operator) -> None:
        space, size = operator.space, operator.pattern.size
        lines = max(_SAMPLED_POINTS / size / space.sizes[0], _FEWEST_LINES)
        wanted = lines ** (0.5 if min(space.sizes[1:]) > 1 else 1)
        # An odd stride meets both parities.
        strides = [int(extent / wanted) | 1 for extent in space.sizes[1:]]
        line, *others = space.box
        points = line, *(every(s, s // 2, among) for s, among in zip(strides, others, strict=True))
        self._samples = operator.sums.data.new_empty((size, _SAMPLED, *shape_of(points)))
        self._kernels = []
        if all(points):
            sources = operator.at(points) | {"out": in_planes(self._samples.flatten(0, 1))}
            self._kernels = [bind_each(size, _strengths, operator.pattern, **sources)]

    def __call__(self, over_ranks: Callable[[np.ndarray], np.ndarray]) -> Strengths:
        """`over_ranks` adds up all ranks' arrays."""
        for kernel in self._kernels:
            kernel()
        totals = over_ranks(self._samples.sum((2, 3, 4)).cpu().numpy())
        by_unknown = np.nan_to_num(totals[:, 1:] / totals[:, :1], posinf=0, neginf=0)
        means = (by_unknown[:, :-1].sum(0) / max(by_unknown[:, :3].any(1).sum(), 1)).tolist()
        sizes = self._samples.new_tensor(by_unknown[:, -1])
        return Strengths(means[:3], means[3:6], means[6], means[7], sizes)


def _strengths(read: Reader, pattern: Pattern, i: int) -> Results:
    entries = Entries(read, pattern)
    # A passive unknown has only its links to another to go by.
    others = (j for j in range(pattern.size) if j != i and pattern.offsets.get((i, j)))
    j = next(others, i) if i in pattern.passive else i
    links: list[dict[int, Term]] = [defaultdict(lambda: read.zero) for _ in range(3)]
    for offset, link in entries.links(i, j).items():
        for by_steps, steps in zip(links, offset, strict=True):
            by_steps[steps] += link
    strengths = [read.total(abs(link) for at, link in some.items() if at) for some in links]
    whole, across, centre = read.total(strengths), read.total(strengths[1:]), entries.centre(i, j)
    shares = [_share(each, whole) for each in strengths]
    # An edge of the grid is not rough.
    sides = [(abs(some[-1]), abs(some[1])) for some in links[1:]]
    rough = read.total(abs(a - b) * (a > 0) * (b > 0) for a, b in sides)
    beside = (link for some in links[1:] for at, link in some.items() if at)
    wrong = read.total(abs(link) * (link * centre > 0) for link in beside)
    terms = (
        *(read.zero + 1, *shares, *(each**8 for each in shares)),
        *(_share(rough, across), _share(wrong, across), -read.total(entries.links(i, i).values())),
    )
    return {("out", i * _SAMPLED + at): term for at, term in enumerate(terms)}


def _share(part: Term, whole: Term) -> Term:
    return (whole > 0).where(part / whole, 0.0)


def floating_components(line: Operator, sizes: Tensor) -> list[int]:
    """Return the unknowns of which a constant is all but a null vector of a level of one line.

    `sizes` are those of the unknowns' links on the level above. Points with no link are masked.
    """
    pattern, found = line.pattern, []
    for i, size in enumerate(sizes.abs().tolist()):
        sums = line.sums.owned[pattern.sum_planes[i, i]]
        planes = [plane for key, plane in pattern.link_planes.items() if key[1:] == (i, i)]
        if planes:
            sums = sums[line.links.owned[planes].any(0)]
        if sums.numel() and sums.mean().abs() <= _FLOATING * size:
            found.append(i)
    return found
