"""Coarsening that merges 2 × 2 × 2 points, and so keeps a star stencil and needs no weights.

With piecewise constant transfers, Pᵀ A P has the right reactions and flow but twice the diffusion,
since points that lie two cells apart are linked as if they lay one. So that part is halved, which
gives the finite volumes of the coarse grid. Rows with no links, as of a boundary, are left out.
"""

import dataclasses
import functools
import itertools

import torch

from petsctorch.codegen.program import FLAG
from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._columns import is_negative
from petsctorch.kernels.multigrid._formulas import Kernels, Reader, Results, bind_each
from petsctorch.kernels.multigrid._interpolation import doubled
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import (
    Planes,
    Points,
    Space,
    Step,
    Triple,
    Window,
    along,
)

_PARTS = [part[::-1] for part in itertools.product((0, 1), repeat=3)]
_FEWEST_POINTS = 4


def may_aggregate(operator: Operator) -> bool:
    """Say whether the grid and this rank's rows allow it. Only an M-matrix stays definite."""
    space, pattern = operator.space, operator.pattern
    return (
        pattern.is_plain_star
        and min(space.sizes) >= _FEWEST_POINTS
        and not any(map(space.has_seam, range(3)))
        and not operator.holds_anywhere(_has_wrong_sign)
    )


def has_fixed_rows(operator: Operator) -> bool:
    """Say whether this rank has a row with no links, of an unknown that has some elsewhere."""
    return operator.holds_anywhere(_is_fixed)


def _has_wrong_sign(read: Reader, pattern: Pattern, i: int) -> Results:
    entries = Entries(read, pattern)
    alike = (link * entries.centre(i, i) > 0 for link in entries.links(i, i).values())
    return {(FLAG, 0): read.total(alike) + is_negative(read, pattern, i)[FLAG, 0]}


def _membership(read: Reader, pattern: Pattern, i: int) -> Results:
    size = read.total(map(abs, Entries(read, pattern).links(i, i).values()))
    return {("out", i): read.zero + 1 if i in pattern.passive else size > 0}


def _is_fixed(read: Reader, pattern: Pattern, i: int) -> Results:
    return {(FLAG, 0): 1 - _membership(read, pattern, i)["out", i]}


def _first_parts(points: Points) -> Points:
    return functools.reduce(doubled, range(3), points)


class Aggregation:
    """The transfers between `fine` and `coarse`, for a matrix of `pattern`."""

    def __init__(self, fine: Space, coarse: Space, pattern: Pattern, *, masked: bool) -> None:
        self.fine, self.coarse, self._size, self._masked = fine, coarse, pattern.size, masked
        self._pattern = pattern
        self._members = fine.planes(self._size * masked, (2, 2, 2), torch.float32)

    @property
    def nbytes(self) -> int:
        return self._members.data.nbytes

    def coarse_pattern(self, *, folded: bool) -> Pattern:
        return dataclasses.replace(self._pattern, folded=folded)

    def restriction(self, fine: Planes, coarse: Planes, _: object) -> list[Step]:
        """Return the steps that set `coarse` from `fine`, which needs one ghost."""
        if not all(box := self.coarse.box):
            return list(fine.exchanges)
        parts = _first_parts(box)
        sources = {"fine": fine.at(parts), "members": self._members.at(parts)}
        kernels = bind_each(self._size, _restricted, self._masked, out=coarse.at(box), **sources)
        return [*fine.exchanges, self.fine.layered(kernels, parts, (1, 1, 1))]

    def prolongation(self, coarse: Planes, fine: Planes, _: object) -> list[Step]:
        """Return the steps that add to `fine`, and to some of its ghosts. Both need one."""
        if not all(box := self.fine.box):
            return list(coarse.exchanges)
        parents = tuple(range(own.start // 2, (own.stop + 1) // 2) for own in box)
        parts, odd = _first_parts(parents), tuple(size % 2 for size in self.fine.sizes)
        kernels = bind_each(
            self._size,
            _prolonged,
            *(self._masked, odd),
            coarse=coarse.at(parents),
            fine=fine.at(parts),
            out=_in_parts(fine.at(parts)),
            members=self._members.at(parts),
            **{f"onward {a}": self.fine.onward(a, parts[a]) for a in range(3) if odd[a]},
        )
        return [*coarse.exchanges, self.fine.layered(kernels, parts, (1, 1, 1))]

    def coarsening(self, fine: Operator, coarse: Operator) -> Step:
        """Return the step that writes `coarse`, once the ghosts of `fine` are filled."""
        steps, kernels = list[Step](), Kernels()
        if self._masked and all(box := self.fine.box):
            sources = fine.at(box) | {"out": self._members.at(box)}
            steps = [bind_each(self._size, _membership, fine.pattern, **sources)]
            steps += self._members.exchanges
        if all(box := self.coarse.box):
            sources = fine.at(parts := _first_parts(box)) | {"members": self._members.at(parts)}
            sources |= {f"coarse {name}": source for name, source in coarse.at(box).items()}
            patterns = fine.pattern, coarse.pattern
            kernels = bind_each(self._size, _coarse_links, *patterns, self._masked, **sources)
            kernels += bind_each(self._size, _coarse_sums, fine.pattern, self._masked, **sources)
        steps.append(kernels)
        return lambda: [step() for step in steps]


def _in_parts(window: Window) -> Window:
    """Return the source with a plane for each part of each unknown."""
    return window.renumbered(lambda plane, _: (plane // len(_PARTS), _PARTS[plane % len(_PARTS)]))


def _member(read: Reader, masked: bool, i: int, at: Triple) -> Term:
    return read("members", i, at) if masked else read.zero + 1


def _restricted(read: Reader, masked: bool, i: int) -> Results:
    parts = (_member(read, masked, i, at) * read("fine", i, at) for at in _PARTS)
    return {("out", i): read.total(parts)}


def _prolonged(read: Reader, masked: bool, odd: Triple, i: int) -> Results:
    results = {}
    for number, at in enumerate(_PARTS):
        value = read("fine", i, at) + _member(read, masked, i, at) * read("coarse", i)
        for axis in range(3):
            if odd[axis] and at[axis]:  # Ghosts beyond the grid must stay zero.
                value = read(f"onward {axis}").where(value, 0.0)
        results["out", i * len(_PARTS) + number] = value
    return results


def _live_link(read: Reader, pattern: Pattern, masked: bool, key: Key, at: Triple) -> Term:
    there = tuple(map(sum, zip(at, key.offset, strict=True)))
    return Entries(read, pattern).link(key, at) * _member(read, masked, key.row, there)


def _coarse_links(read: Reader, fine: Pattern, coarse: Pattern, masked: bool, i: int) -> Results:
    results = {}
    for key, plane in coarse.link_planes.items():
        if key.row != i:
            continue
        axis, parts = [abs(steps) for steps in key.offset].index(1), []
        for at in (at for at in _PARTS if at[axis] == (key.offset[axis] > 0)):
            link = diffusion = _live_link(read, fine, masked, key, at)
            if not coarse.folded:
                back = Entries(read, fine).link(key, at, transpose=True)
                diffusion = (abs(back) < abs(link)).where(back, link)
            parts.append(link - diffusion / 2)
        results["coarse links", plane] = read.total(parts)
    return results


def _coarse_sums(read: Reader, pattern: Pattern, masked: bool, i: int) -> Results:
    entries, results = Entries(read, pattern), {}
    for j in (j for row, j in pattern.pairs if row == i != j):
        results["coarse sums", pattern.sum_planes[i, j]] = read.total(
            entries.sum(i, j, at) * _member(read, masked, i, at) * _member(read, masked, j, at)
            for at in _PARTS
        )
    members = [_member(read, masked, i, at) for at in _PARTS]
    own = [_own_sum(read, pattern, masked, i, at) for at in _PARTS]
    total = read.total(member * each for member, each in zip(members, own, strict=True))
    # With no member it needs a diagonal, of any size.
    total = read.total(members).where(total, entries.sum(i, i))
    return results | {("coarse sums", pattern.sum_planes[i, i]): total}


def _own_sum(read: Reader, pattern: Pattern, masked: bool, i: int, at: Triple) -> Term:
    """Return a point's share. What leaks through a wall has half a cell further to go."""
    entries, inward = Entries(read, pattern), read.zero
    total = entries.sum(i, i, at)
    for axis in range(3):
        keys = [Key(along(axis, side), i, i) for side in (-1, 1)]
        lower, upper = (_live_link(read, pattern, masked, key, at) for key in keys)
        if masked:
            total -= read.total(entries.link(key, at) for key in keys) - (lower + upper)
        inward += (lower.equals(0) + upper.equals(0)) * (lower + upper)
    sign = (inward > 0).where(-1.0, 1.0)
    leak, inward = sign * total, abs(inward)
    if (i, i) in pattern.local_pairs:
        # Of a reaction's loss only what no other unknown gains, if they are in the same units.
        losses = [_column_excess(entries, pattern, j, at) for j in range(pattern.size)]
        is_dominant = functools.reduce(lambda a, b: a.call("minimum", b), losses) >= 0
        leak = is_dominant.where(leak - abs(entries.sum(i, i, at)) + losses[i], 0.0)
    less = (leak * leak / (leak + 2 * inward)).call("minimum", inward)
    return total - sign * (leak > 0).where(less, 0.0)


def _column_excess(entries: Entries, pattern: Pattern, j: int, at: Triple) -> Term:
    others = (abs(entries.sum(i, j, at)) for i in range(pattern.size) if i != j)
    return abs(entries.sum(j, j, at)) - sum(others)
