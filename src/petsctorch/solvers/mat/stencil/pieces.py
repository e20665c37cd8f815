"""Cut a stencil into terms that read the Vec itself, and thin ones that read its halo.

No ghosted copy of the Vec is made: only the neighbours' surface is fetched.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from petsctorch.grid.exchange_plan import ExchangePlan, Width, spans
from petsctorch.grid.layout import Layout, open_mesh
from petsctorch.kernels.coefficients import FULL_KIND, SCALAR_KIND, Term, over_grid
from petsctorch.solvers.mat.stencil.storage import Coefficient, Offset


class _Stretch(NamedTuple):
    """Owned points along one axis whose neighbours lie together in `source`."""

    start: int
    stop: int
    source: range  # counted from the first owned point: the owned ones, or a halo region's
    origin: int  # the first neighbour's place in `source`


class Pieces:
    """A stencil's terms. Source 0 is the owned points; the others are what `plan` receives."""

    def __init__(self, layout: Layout, coefficients: Mapping[Offset, Coefficient]) -> None:
        self._layout = layout
        shifts = [_within_one_period(layout, offset) for offset in coefficients]
        reach = [(-min(0, *along), max(0, *along)) for along in zip(*shifts, strict=True)]
        self._spans = [spans(layout, axis, width) for axis, width in enumerate(reach)]
        self.plan = plan = _plan_for(layout, reach, shifts)
        boxes = [plan.interior, *(message.box for message in plan.receives)]
        self._sources = [
            tuple(range(side.start, side.stop) for side in plan.within_interior(box)[::-1])
            for box in boxes
        ]
        self.shapes = [_in_three(tuple(map(len, source)), 1) for source in self._sources]
        self.terms: list[Term] = []
        self.offsets: list[Offset] = []  # of each term
        for (offset, coefficient), shift in zip(coefficients.items(), shifts, strict=True):
            parts = {None: coefficient} if isinstance(coefficient, torch.Tensor) else coefficient
            spread = {
                entry: over_grid(values, layout.shape)[(None,) * (3 - len(offset))]
                for entry, values in parts.items()
            }
            along_axes = [self._stretches(axis, steps) for axis, steps in enumerate(shift)]
            for stretches in itertools.product(*along_axes):
                self._add(spread, *zip(*stretches, strict=True))
                self.offsets += [offset] * len(spread)

    def source_points(self, source: int) -> np.ndarray:
        """Return the block row of each of a source's points, shaped (z, y, x)."""
        along_axes = zip(open_mesh(self._sources[source]), self._layout.ranges, strict=True)
        coordinates = [start + along for along, (start, _) in along_axes]
        return self._layout.numbers(coordinates).reshape(self.shapes[source])

    def gradients(
        self,
        coefficients: Mapping[Offset, torch.Tensor],
        rows: torch.Tensor,
        sources: Sequence[torch.Tensor],
    ) -> dict[Offset, torch.Tensor]:
        """Return the derivative of `rows` · (the terms' product with `sources`) by each."""
        gradients = {offset: torch.zeros_like(c) for offset, c in coefficients.items()}
        for offset, term in zip(self.offsets, self.terms, strict=True):
            box = term.box(term.target)
            u, v = rows[box], sources[term.source][term.box(term.origin)]
            kind = term.coefficient.ndim - 3
            product = u[..., :, None] * v[..., None, :] if kind == FULL_KIND else u * v
            if kind == SCALAR_KIND:
                product = product.sum(-1)
            total = gradients[offset][(None,) * (3 - len(offset))]
            extents = zip(box, total.shape, strict=False)
            part = total[tuple(span if extent > 1 else slice(None) for span, extent in extents)]
            part += product.sum_to_size(part.shape)
        return gradients

    def _add(
        self,
        parts: Mapping[tuple[int, int] | None, torch.Tensor],
        starts: tuple[int, ...],
        stops: tuple[int, ...],
        source: tuple[range, ...],
        origin: tuple[int, ...],
    ) -> None:
        target = _in_three(starts, 0)
        box = tuple(map(slice, target, _in_three(stops, 1)))
        where = target, self._sources.index(source), _in_three(origin, 0)
        self.terms += (Term(values[box], *where, entry) for entry, values in parts.items())

    def _stretches(self, axis: int, shift: int) -> Iterator[_Stretch]:
        owned = self._sources[0][axis]
        for span in self._spans[axis]:
            covered = range(span.target, span.target + span.length)
            source, skipped = covered, 0
            # Own points are read in place, even a period away, so that preconditioners keep them.
            if span.owner == self._layout.place[axis]:
                source, skipped = owned, span.source
            low, high = max(shift, covered.start), min(shift + len(owned), covered.stop)
            if low < high:
                yield _Stretch(low - shift, high - shift, source, skipped + low - covered.start)


def _within_one_period(layout: Layout, offset: Offset) -> Offset:
    return tuple(
        int(math.copysign(abs(shift) % size, shift)) if periodic else shift
        for shift, size, periodic in zip(offset, layout.sizes, layout.periodic, strict=True)
    )


def _plan_for(layout: Layout, reach: list[Width], shifts: list[Offset]) -> ExchangePlan:
    """Plan to fetch only the faces, edges and corners that some shift reaches."""
    # Round an axis that lies on one rank, the terms read the Vec itself.
    widths = [(0, 0) if layout.wraps_onto_itself(a) else width for a, width in enumerate(reach)]
    directions = {
        direction
        for shift in shifts
        for direction in itertools.product(*({0, (steps > 0) - (steps < 0)} for steps in shift))
    }
    return ExchangePlan(layout, widths, directions)


def _in_three(per_axis: tuple[int, ...], filler: int) -> tuple[int, ...]:
    """Turn (x[, y[, z]]) into (z, y, x)."""
    return (filler,) * (3 - len(per_axis)) + per_axis[::-1]
