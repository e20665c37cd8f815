"""Cut a stencil into terms that read the Vec itself, and thin ones that read a halo.

No ghosted copy of the Vec is made: only the neighbours' surface is fetched.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from petsctorch.grid.layout import Layout, open_mesh
from petsctorch.kernels.coefficients import Term, over_grid

Offset = tuple[int, ...]


class _Stretch(NamedTuple):
    """Owned points along one axis whose neighbours lie together in `source`."""

    start: int
    stop: int
    source: range  # global coordinates: the owned ones, or a halo's
    origin: int  # the first neighbour's place in `source`


class Pieces:
    """A stencil's terms. Source 0 is the owned points; the others are the halo's regions."""

    def __init__(self, layout: Layout, coefficients: Mapping[Offset, torch.Tensor]) -> None:
        self._layout = layout
        self._offsets = list(coefficients)
        self._sources = [tuple(range(*owned) for owned in layout.ranges)]
        self.terms: list[Term] = []
        self.offsets: list[Offset] = []  # of each term
        for offset, coefficient in coefficients.items():
            values = over_grid(coefficient, layout.shape)[(None,) * (3 - len(offset))]
            along_axes = [self._stretches(axis, shift) for axis, shift in enumerate(offset)]
            for stretches in itertools.product(*along_axes):
                self._add(values, *zip(*stretches, strict=True))
                self.offsets.append(offset)
        self.shapes = [_in_three(tuple(map(len, source)), 1) for source in self._sources]

    def source_points(self, source: int) -> np.ndarray:
        """Return the block row of each of a source's points, shaped (z, y, x)."""
        return self._layout.numbers(open_mesh(self._sources[source])).reshape(self.shapes[source])

    def halo_points(self) -> np.ndarray:
        """Return the block rows of all regions, one after another."""
        regions = [self.source_points(source).ravel() for source in range(1, len(self.shapes))]
        return np.concatenate([np.empty(0, np.int64), *regions])

    def regions(self, halo: torch.Tensor, dof: int) -> list[torch.Tensor]:
        """Return a (z, y, x, dof) view of each region in the flat `halo`."""
        shapes = [(*shape, dof) for shape in self.shapes[1:]]
        parts = halo.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _add(
        self,
        values: torch.Tensor,
        starts: tuple[int, ...],
        stops: tuple[int, ...],
        source: tuple[range, ...],
        origin: tuple[int, ...],
    ) -> None:
        if source not in self._sources:
            self._sources.append(source)
        target = _in_three(starts, 0)
        box = tuple(map(slice, target, _in_three(stops, 1)))
        self.terms.append(
            Term(values[box], target, self._sources.index(source), _in_three(origin, 0))
        )

    def _stretches(self, axis: int, shift: int) -> Iterator[_Stretch]:
        size, periodic = self._layout.sizes[axis], self._layout.periodic[axis]
        start, stop = self._layout.ranges[axis]
        owned = range(start, stop)

        def reduced(shift: int) -> int:
            return int(math.copysign(abs(shift) % size, shift)) if periodic else shift

        # Each candidate is the coordinates that a source covers, and the source.
        if periodic and len(owned) == size:
            candidates = [(range(at, at + size), owned) for at in (-size, 0, size)]
        else:
            shifts = [reduced(offset[axis]) for offset in self._offsets]
            low, high = start + min(shifts), stop + max(shifts)
            if not periodic:
                low, high = max(low, 0), min(high, size)
            candidates = [(part, part) for part in (range(low, start), owned, range(stop, high))]
        first = start + reduced(shift)
        for covered, source in candidates:
            low, high = max(first, covered.start), min(first + len(owned), covered.stop)
            if low < high:
                yield _Stretch(low - first, high - first, source, low - covered.start)


def _in_three(per_axis: tuple[int, ...], filler: int) -> tuple[int, ...]:
    """Turn (x[, y[, z]]) into (z, y, x)."""
    return (filler,) * (3 - len(per_axis)) + per_axis[::-1]
