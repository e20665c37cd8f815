"""Bring rows that state a boundary condition to the scale of the rows that read them.

A row such as u₀ − u₁ = 0 may have any size, but Pᵀ A P adds it to its neighbours, where one of size
1 is lost beside theirs of 1 / h². Such a row gets the size at which its links are symmetric. A row
that fixes a value, such as u₀ = 0 or u₀ + u₁ = 0, becomes a penalty.
"""

from collections import defaultdict

import torch

from petsctorch.codegen.program import FLAG
from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind_each
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import Planes, Step

_PENALTY = 1e4


class RowScales:
    """A factor for each row of an operator that is not folded, and whose ghosts are filled."""

    def __init__(self, operator: Operator) -> None:
        self.operator, space, self._pattern = operator, operator.space, operator.pattern
        self._box, self.factors = (
            space.box,
            space.planes(self._pattern.size, (0, 0, 0), torch.float32),
        )
        self._steps: list[Step] = []
        if all(box := space.box):
            factors, rows = self.factors.at(box), operator.at(box)
            scaled = {f"scaled {name}": source for name, source in rows.items()}
            self._steps = [
                bind_each(self._pattern.size, _factors, self._pattern, out=factors, **rows),
                bind_each(
                    self._pattern.size,
                    _scaled_rows,
                    self._pattern,
                    factors=factors,
                    **rows,
                    **scaled,
                ),
            ]

    @staticmethod
    def are_needed(operator: Operator) -> bool:
        """Say whether this rank has a row to scale."""
        return operator.holds_anywhere(_is_scaled)

    def scale_matrix(self) -> None:
        for step in self._steps:
            step()

    def scaling(self, vector: Planes) -> list[Step]:
        """Return the steps that scale a vector in place."""
        if not all(box := self._box):
            return []
        values, factors = vector.at(box), self.factors.at(box)
        return [
            bind_each(self._pattern.size, _scaled_vector, factors=factors, x=values, out=values)
        ]


def _factor(read: Reader, pattern: Pattern, i: int) -> Term:
    entries = Entries(read, pattern)
    links = entries.links(i, i)
    if not links:
        return read.zero + 1
    incoming = {
        key.offset: entries.link(key, transpose=True)
        for key in (Key(offset, i, i).mirrored for offset in links)
    }
    size, centre = read.total(map(abs, links.values())), entries.centre(i, i)
    penalty = -_PENALTY * read.total(incoming.values()) / centre
    factor = (size.equals(0) * (abs(penalty) > 0) * penalty.is_finite()).where(penalty, 1.0)
    rays = defaultdict(list)
    for offset in links:
        if offset.count(0) == 2:
            rays[tuple((steps > 0) - (steps < 0) for steps in offset)].append(offset)
    for ray, offsets in rays.items():
        on_ray = read.total(abs(links[offset]) for offset in offsets)
        outwards = read.total(links[offset] for offset in offsets)
        ratio = (outwards * centre > 0).where(penalty, incoming.get(ray, read.zero) / outwards)
        is_one_sided = (on_ray >= size) * (abs(ratio) > 0) * ratio.is_finite()
        factor = is_one_sided.where(ratio, factor)
    return factor


def _factors(read: Reader, pattern: Pattern, i: int) -> Results:
    return {("out", i): _factor(read, pattern, i)}


def _is_scaled(read: Reader, pattern: Pattern, i: int) -> Results:
    return {(FLAG, 0): abs(_factor(read, pattern, i) - 1) > 0.5}


def _scaled_rows(read: Reader, pattern: Pattern, i: int) -> Results:
    planes = [("links", plane) for key, plane in pattern.link_planes.items() if key.row == i]
    planes += [("sums", plane) for (row, _), plane in pattern.sum_planes.items() if row == i]
    return {(f"scaled {name}", at): read(name, at) * read("factors", i) for name, at in planes}


def _scaled_vector(read: Reader, i: int) -> Results:
    return {("out", i): read("x", i) * read("factors", i)}
