"""The coarse matrix Pᵀ A P, for an interpolation P along one axis.

Reactions, which couple the unknowns of one point, are lumped and stay within a point. Otherwise
five species would fill 27 blocks of 25 entries, and not one such block and 26 diagonals.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind
from petsctorch.kernels.multigrid._interpolation import Interpolation, doubled, weight
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import HERE, Space, Triple, along, replaced

# Where the fine points from 2 I − 1 − reach to 2 I + 1 + reach lie, counted from 2 I. They are
# evenly spaced, except that a periodic axis of odd length has a gap between its two even ends.
_Places = tuple[int, ...]


def _places(fine: Space, axis: int, reach: int, coarse_point: int) -> _Places:
    size, centre = fine.sizes[axis], 2 * coarse_point
    has_gap = fine.periodic[axis] and size % 2
    return tuple(p + has_gap * ((centre + p) // size) for p in range(-1 - reach, 2 + reach))


def _runs(fine: Space, axis: int, reach: int, points: range) -> Iterator[tuple[range, _Places]]:
    """Cut coarse points into runs that see the same places."""
    ends = reach + 1
    cuts = sorted({*points[: ends + 1], *points[-ends:], points.stop})
    stretches = itertools.pairwise(cuts)
    for places, run in itertools.groupby(stretches, lambda s: _places(fine, axis, reach, s[0])):
        first, *rest = run
        yield range(first[0], (rest or [first])[-1][1]), places


def _rows(places: _Places) -> list[int]:
    """Return the fine rows that a coarse one collects, counted from its own."""
    return [row for row in (-1, 0, 1) if places[len(places) // 2 + row] == row]


def _parents(place: int) -> range:
    return range(place // 2, (place + 1) // 2 + 1)


def coarse_pattern(pattern: Pattern, interpolation: Interpolation, *, folded: bool) -> Pattern:
    """Return the pattern of the coarse matrix, which is the same on all ranks."""
    space, coarse, axis = interpolation.fine, interpolation.coarse, interpolation.axis
    runs = _runs(space, axis, pattern.reach[axis], range(coarse.sizes[axis]))
    geometries = frozenset(places for _, places in runs)
    return _coarse_pattern(pattern, axis, geometries, _landings(pattern, coarse, axis), folded)


def _landings(fine: Pattern, coarse: Space, axis: int) -> tuple[tuple[int, int | None], ...]:
    most = fine.reach[axis] + 1
    return tuple((steps, coarse.landing(axis, steps)) for steps in range(-most, most + 1))


@functools.lru_cache(maxsize=1024)
def _coarse_pattern(
    pattern: Pattern,
    axis: int,
    geometries: frozenset[_Places],
    landings: tuple[tuple[int, int | None], ...],
    folded: bool,
) -> Pattern:
    landing, keys = dict(landings), {Key(HERE, *pair) for pair in pattern.pairs}
    spreading = [key for key in pattern.keys if key[1:] not in pattern.local_pairs]
    spreading += [key for key in pattern.links if key[1:] in pattern.local_pairs]
    for places in geometries:
        for row, (offset, i, j) in itertools.product(_rows(places), spreading):
            for parent in _parents(places[len(places) // 2 + row + offset[axis]]):
                if landing[parent] is not None:
                    keys.add(Key(replaced(offset, axis, landing[parent]), i, j))
    coarse = Pattern.of(pattern.size, keys | {key.mirrored for key in keys if folded})
    return dataclasses.replace(coarse, folded=folded, passive=pattern.passive)


class Galerkin:
    """Writes this rank's rows of `coarse`, once the ghosts of the other two are filled."""

    def __init__(self, fine: Operator, interpolation: Interpolation, coarse: Operator) -> None:
        axis, box, pattern = interpolation.axis, coarse.space.box, fine.pattern
        self._kernels = []
        runs = _runs(fine.space, axis, pattern.reach[axis], box[axis]) if all(box) else ()
        for run, places in runs:
            points = replaced(box, axis, run)
            sources = fine.at(doubled(points, axis)) | {
                "weights": interpolation.weights.at(points),
                "coarse links": coarse.links.at(points),
                "coarse sums": coarse.sums.at(points),
            }
            constants = (
                pattern,
                coarse.pattern,
                axis,
                places,
                _landings(pattern, coarse.space, axis),
            )
            for i in range(pattern.size):
                self._kernels.append(bind(_coarse_row, *constants, i, **sources))

    def __call__(self) -> None:
        for kernel in self._kernels:
            kernel()


def _coarse_row(
    read: Reader,
    fine: Pattern,
    coarse: Pattern,
    axis: int,
    places: _Places,
    landings: tuple[tuple[int, int | None], ...],
    i: int,
) -> Results:
    entries, landing, one = Entries(read, fine), dict(landings), read.zero + 1

    def shares(unknown: int, point: Triple) -> dict[int, Term]:
        """Return a fine point's row of P, by the coarse offset along the axis."""
        parents = _parents(places[len(places) // 2 + point[axis]])
        if len(parents) == 1:
            return {parents[0]: one}
        at = replaced(point, axis, parents[0])
        return {parent: weight(read, unknown, side, at) for side, parent in enumerate(parents)}

    def whole(unknown: int, point: Triple) -> Term:
        return read.total(shares(unknown, point).values())

    links: dict[Key, list[Term]] = defaultdict(list)
    sums: dict[int, list[Term]] = defaultdict(list)
    for row, (_, j) in itertools.product(_rows(places), (p for p in fine.pairs if p[0] == i)):
        at = along(axis, row)
        values, row_sum, kept = entries.links(i, j, at), entries.sum(i, j, at), shares(i, at)[0]
        if (i, j) in fine.local_pairs:
            # One share for all unknowns keeps a fast reaction's equilibrium.
            reacting = sorted({k for k, _ in fine.local_pairs})
            lumped = (shares(k, at)[0] * whole(k, at) for k in reacting)
            sums[j].append(row_sum * functools.reduce(lambda a, b: a.call("maximum", b), lumped))
            row_sum = read.zero
        values[HERE] = row_sum - read.total(values.values())
        # By differences, since these terms mostly cancel.
        spread = [row_sum * whole(j, at)]
        for offset, value in values.items():
            point = along(axis, row, offset)
            if offset != HERE:
                spread.append(value * (whole(j, point) - whole(j, at)))
            for parent, share in shares(j, point).items():
                if landing[parent] is not None:
                    links[Key(replaced(offset, axis, landing[parent]), i, j)].append(
                        kept * value * share
                    )
        sums[j].append(kept * read.total(spread))
    return {
        ("coarse links", plane): read.total(links[key])
        for key, plane in coarse.link_planes.items()
        if key.row == i
    } | {("coarse sums", coarse.sum_planes[i, j]): read.total(some) for j, some in sums.items()}
