"""The coarse matrix Pᵀ A P, for an interpolation P along one axis.

Reactions, which couple the unknowns of one point, are lumped and stay within a point. Otherwise
five species would fill 27 blocks of 25 entries, and not one such block and 26 diagonals.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

import torch

from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind, bind_each
from petsctorch.kernels.multigrid._interpolation import Interpolation, Scheme, doubled
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import HERE, Space, Step, Triple, along, replaced

# Where the fine points that a coarse row I reads lie, counted from 2 I in the middle. They are
# evenly spaced, except that a periodic axis of odd length has a gap between its two even ends.
_Places = tuple[int, ...]


def _places(fine: Space, axis: int, reach: int, coarse_point: int) -> _Places:
    size, centre = fine.sizes[axis], 2 * coarse_point
    has_gap = fine.has_seam(axis)
    return tuple(p + has_gap * ((centre + p) // size) for p in range(-1 - reach, 2 + reach))


def _runs(fine: Space, axis: int, reach: int, points: range) -> Iterator[tuple[range, _Places]]:
    """Cut coarse points into runs that see the same places."""
    ends = reach + 1
    cuts = sorted({*points[: ends + 1], *points[-ends:], points.stop})
    stretches = itertools.pairwise(cuts)
    for places, run in itertools.groupby(stretches, lambda s: _places(fine, axis, reach, s[0])):
        first, *rest = run
        yield range(first[0], (rest or [first])[-1][1]), places


def _rows(scheme: Scheme, places: _Places) -> list[int]:
    """Return the fine rows that a coarse one collects, counted from its own."""
    return [row for row in scheme.children if places[len(places) // 2 + row] == row]


def coarse_pattern(pattern: Pattern, interpolation: Interpolation, *, folded: bool) -> Pattern:
    """Return the pattern of the coarse matrix, which is the same on all ranks."""
    scheme, coarse, axis = interpolation.scheme, interpolation.coarse, interpolation.axis
    reach = pattern.reach[axis] + scheme.is_spline
    runs = _runs(interpolation.fine, axis, reach, range(coarse.sizes[axis]))
    geometries = frozenset(places for _, places in runs)
    return _coarse_pattern(pattern, scheme, geometries, _landings(pattern, coarse, axis), folded)


def _landings(fine: Pattern, coarse: Space, axis: int) -> tuple[tuple[int, int | None], ...]:
    most = fine.reach[axis] + 1
    return tuple((steps, coarse.landing(axis, steps)) for steps in range(-most, most + 1))


@functools.lru_cache(maxsize=1024)
def _coarse_pattern(
    pattern: Pattern,
    scheme: Scheme,
    geometries: frozenset[_Places],
    landings: tuple[tuple[int, int | None], ...],
    folded: bool,
) -> Pattern:
    axis, landing = scheme.axis, dict(landings)
    keys = {Key(HERE, *pair) for pair in pattern.pairs}
    spreading = [key for key in pattern.keys if key[1:] not in pattern.local_pairs]
    spreading += [key for key in pattern.links if key[1:] in pattern.local_pairs]
    for places in geometries:
        for row, (offset, i, j) in itertools.product(_rows(scheme, places), spreading):
            for parent in scheme.parents(places[len(places) // 2 + row + offset[axis]]):
                if landing[parent] is not None:
                    keys.add(Key(replaced(offset, axis, landing[parent]), i, j))
    coarse = Pattern.of(pattern.size, keys | {key.mirrored for key in keys if folded})
    return dataclasses.replace(coarse, folded=folded, passive=pattern.passive)


class Galerkin:
    """Writes this rank's rows of `coarse`, once the ghosts of the other two are filled."""

    def __init__(self, fine: Operator, interpolation: Interpolation, coarse: Operator) -> None:
        axis, box, pattern = interpolation.axis, coarse.space.box, fine.pattern
        landings = _landings(pattern, coarse.space, axis)
        rounding = 2**-24 * (coarse.links.data.dtype == torch.float32)
        self._kernels: list[Step] = []
        scheme = interpolation.scheme
        reach = pattern.reach[axis] + scheme.is_spline
        runs = _runs(fine.space, axis, reach, box[axis]) if all(box) else ()
        for run, places in runs:
            points = replaced(box, axis, run)
            sources = fine.at(doubled(points, axis)) | {
                "weights": interpolation.weights.at(points),
                "coarse links": coarse.links.at(points),
                "coarse sums": coarse.sums.at(points),
            }
            constants = pattern, coarse.pattern, scheme, places, landings, rounding
            self._kernels.append(bind_each(pattern.size, _coarse_row, *constants, **sources))
            if pattern.local_pairs:
                sources["so far"] = sources["coarse sums"]
                self._kernels.append(bind(_lumped, pattern, scheme, places, **sources))

    def __call__(self) -> None:
        for kernel in self._kernels:
            kernel()


def _shares(
    read: Reader, scheme: Scheme, places: _Places, unknown: int, point: Triple
) -> dict[int, Term]:
    """Return a fine point's row of P, by the coarse offset along the axis."""
    return scheme.shares(read, unknown, places[len(places) // 2 + point[scheme.axis]], point)


def _coarse_row(
    read: Reader,
    fine: Pattern,
    coarse: Pattern,
    scheme: Scheme,
    places: _Places,
    landings: tuple[tuple[int, int | None], ...],
    rounding: float,
    i: int,
) -> Results:
    """Return the links of an unknown, and its sums but for the reactions."""
    entries, landing, axis = Entries(read, fine), dict(landings), scheme.axis
    shares = functools.partial(_shares, read, scheme, places)

    def whole(unknown: int, point: Triple) -> Term:
        return read.total(shares(unknown, point).values())

    links: dict[Key, list[Term]] = defaultdict(list)
    sums: dict[int, list[Term]] = defaultdict(list)
    columns = [j for row, j in fine.pairs if row == i and (j == i or fine.offsets[i, j])]
    for row, j in itertools.product(_rows(scheme, places), columns):
        at = along(axis, row)
        values, kept = entries.links(i, j, at), shares(i, at)[0]
        row_sum = read.zero if (i, j) in fine.local_pairs else entries.sum(i, j, at)
        values[HERE] = row_sum - read.total(values.values())
        # By differences, since these terms mostly cancel.
        spread = [row_sum * whole(j, at)]
        for offset, value in values.items():
            point = along(axis, row, offset)
            if offset != HERE:
                spread.append(value * (whole(j, point) - whole(j, at)))
            for parent, share in shares(j, point).items():
                if landing[parent] is not None:
                    key = Key(replaced(offset, axis, landing[parent]), i, j)
                    links[key].append(kept * value * share)
        sums[j].append(kept * read.total(spread))
    results = {("coarse sums", coarse.sum_planes[i, j]): read.total(s) for j, s in sums.items()}
    # Stiff links of both signs can cancel. Rounded to the stiffer side, they stay definite.
    nudge = (entries.centre(i, i) < 0).where(rounding, -rounding)
    for key, plane in coarse.link_planes.items():
        if key.row == i:
            link = read.total(links[key])
            results["coarse links", plane] = link + nudge * abs(link) if key.column == i else link
    return results


def _lumped(read: Reader, fine: Pattern, scheme: Scheme, places: _Places) -> Results:
    """Add the reactions to the sums. One share for all keeps a fast reaction's equilibrium."""
    entries, portions = Entries(read, fine), {}
    for at in (along(scheme.axis, row) for row in _rows(scheme, places)):
        rows = (
            _shares(read, scheme, places, i, at) for i in sorted({i for i, _ in fine.local_pairs})
        )
        each = (shares[0] * read.total(shares.values()) for shares in rows)
        portions[at] = functools.reduce(lambda a, b: a.call("maximum", b), each)
    results = {}
    for i, j in sorted(fine.local_pairs):
        plane = fine.sum_planes[i, j]  # All levels have the same pairs.
        total = read.total(entries.sum(i, j, at) * portion for at, portion in portions.items())
        results["coarse sums", plane] = total + read("so far", plane) if i == j else total
    return results
