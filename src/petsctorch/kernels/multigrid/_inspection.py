"""What the set-up asks about a matrix: its range, its symmetry, and its strong axes."""

import math

import torch
from torch import Tensor

from petsctorch.codegen.program import FLAG
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind
from petsctorch.kernels.multigrid._operator import Entries, Operator, Pattern
from petsctorch.kernels.multigrid._planes import Triple, every, in_planes, shape_of

# Leaves float32 room for a row's weak links, and for the growth of coarse rows.
_NARROW_RANGE = 1e24
# Two roundings of float32.
_ASYMMETRY = 3e-7
_SAMPLED_POINTS, _FEWEST_LINES = 20_000, 25
_FLOATING = 1e-10


def unfit_point(operator: Operator) -> Triple | None:
    """Return a point of this rank with a row that is zero, not finite, or out of float32's range.

    The last counts only if the links are stored in that.
    """
    box = operator.space.box
    most = _NARROW_RANGE if operator.links.data.dtype == torch.float32 else math.inf
    if not (all(box) and bind(_is_unfit, operator.pattern, most, FLAG, **operator.at(box))()):
        return None
    marks = operator.sums.data.new_empty((1, *shape_of(box)))
    bind(_is_unfit, operator.pattern, most, "out", out=in_planes(marks), **operator.at(box))()
    place = torch.unravel_index(marks.argmax(), marks.shape[1:])
    return tuple(along[int(at)] for along, at in zip(box, place[::-1], strict=True))


def _is_unfit(read: Reader, pattern: Pattern, most: float, name: str) -> Results:
    entries, fits = Entries(read, pattern), read.zero + 1
    for i in range(pattern.size):
        terms = [entries.link(key) for key in pattern.links if key.row == i]
        terms += [entries.sum(*pair) for pair in pattern.pairs if pair[0] == i]
        size = read.total(map(abs, terms))
        fits *= (size > 1 / most) * (size < most)
    return {(name, 0): 1 - fits}


def has_symmetric_links(operator: Operator) -> bool:
    """Say whether this rank's rows are symmetric, reactions aside. The ghosts must be filled."""
    pattern, box = operator.pattern, operator.space.box
    if set(pattern.links) != {key.mirrored for key in pattern.links}:
        return False
    return not (all(box) and pattern.links and bind(_is_skew, pattern, **operator.at(box))())


def _is_skew(read: Reader, pattern: Pattern) -> Results:
    entries, faults = Entries(read, pattern), []
    for key in pattern.links:
        if key < key.mirrored:
            link = entries.link(key)
            faults.append(abs(link - entries.link(key, transpose=True)) > _ASYMMETRY * abs(link))
    for i, j in pattern.pairs:
        if i < j and pattern.offsets[i, j]:
            links = [*entries.links(i, j).values(), *entries.links(j, i).values()]
            size = read.total(map(abs, [entries.sum(i, j), *links]))
            faults.append(abs(entries.centre(i, j) - entries.centre(j, i)) > _ASYMMETRY * size)
    return {(FLAG, 0): read.total(faults)}


class Survey:
    """Samples the same lines on any number of ranks. The ghosts of a folded matrix must be filled.

    A call returns this rank's sums, (7 + unknowns,), of: each axis's share of a row's links; the
    eighth power of those, which counts where one axis dominates; 1; and minus each unknown's links.
    """

    def __init__(self, operator: Operator) -> None:
        space, size = operator.space, operator.pattern.size
        lines = max(_SAMPLED_POINTS / space.sizes[0], _FEWEST_LINES)
        wanted = lines ** (0.5 if min(space.sizes[1:]) > 1 else 1)
        # An odd stride meets both parities.
        strides = [int(extent / wanted) | 1 for extent in space.sizes[1:]]
        line, *others = space.box
        points = line, *(every(s, s // 2, among) for s, among in zip(strides, others, strict=True))
        self._samples = operator.sums.data.new_empty((7 + size, *shape_of(points)))
        self._kernels = []
        if all(points):
            sources = operator.at(points) | {"out": in_planes(self._samples)}
            self._kernels = [bind(_strengths, operator.pattern, **sources)]

    def __call__(self) -> Tensor:
        for kernel in self._kernels:
            kernel()
        return self._samples.sum((1, 2, 3)).cpu()


def _strengths(read: Reader, pattern: Pattern) -> Results:
    entries, shares = Entries(read, pattern), [read.zero] * 3
    for pair in [(i, i) for i in range(pattern.size) if pattern.offsets[i, i]] or pattern.pairs:
        links = entries.links(*pair)
        strengths = [
            read.total(
                abs(read.total(link for offset, link in links.items() if offset[axis] == steps))
                for steps in sorted({offset[axis] for offset in links} - {0})
            )
            for axis in range(3)
        ]
        whole = read.total(strengths)
        inverse = (whole > 0).where(1 / (whole * pattern.size), 0.0)
        shares = [share + each * inverse for share, each in zip(shares, strengths, strict=True)]
    pulls = (-read.total(entries.links(i, i).values()) for i in range(pattern.size))
    terms = *shares, *(share**8 for share in shares), read.zero + 1, *pulls
    return {("out", plane): term for plane, term in enumerate(terms)}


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
