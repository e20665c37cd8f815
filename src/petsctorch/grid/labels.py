"""The names and coordinates under which people see a Field."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray

    from petsctorch.grid.field import Field

_POINTS_IN_A_PIECE = 1 << 15


@dataclass(frozen=True, eq=False)
class Axis:
    """Points at `first` + i `spacing`, or at `stretched`, which then lists them all."""

    size: int
    first: float = 0.0
    spacing: float = 1.0
    stretched: np.ndarray | None = None

    def at(self, indices: range) -> np.ndarray:
        places = np.arange(indices.start, indices.stop, indices.step)
        if self.stretched is None:
            return self.first + self.spacing * places
        return self.stretched[places]

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield all points in short runs, each after its first index. A 1D grid may be huge."""
        for start in range(0, self.size, _POINTS_IN_A_PIECE):
            yield start, self.at(range(self.size)[start : start + _POINTS_IN_A_PIECE])


@dataclass(frozen=True)
class Labels:
    """A name for each component, and the axes in (x, y, z) order."""

    names: tuple[str, ...]
    axes: tuple[Axis, ...]


def unused_name(name: str, taken: Collection[str]) -> str:
    """Return a coordinate's name, which gives way to a species such as x by adding a _."""
    return unused_name(f"{name}_", taken) if name in taken else name


def axis_names(dim: int, taken: Collection[str]) -> Sequence[str]:
    return [unused_name(name, taken) for name in "xyz"[:dim]]


def gathered(field: Field, chosen: Sequence[range]) -> np.ndarray | None:
    """Return on rank 0 the values at some (x, y, z) indices, as (nz, ny, nx, dof). Collective."""
    places, local = [], []
    for indices, (start, stop) in zip(chosen[::-1], field.grid.ranges[::-1], strict=True):
        points = np.arange(indices.start, indices.stop, indices.step)
        owned = (start <= points) & (points < stop)
        places.append(np.flatnonzero(owned))
        local.append(points[owned] - start)
    parts = field.grid.comm.gather((places, field.to_host().array[np.ix_(*local)]))
    if parts is None:
        return None
    whole = np.empty((*map(len, chosen[::-1]), field.dof), field.dtype)
    for places, values in parts:
        whole[np.ix_(*places)] = values
    return whole


def as_dataset(field: Field, labels: Labels, time: float | None, whole: bool) -> xarray.Dataset:
    """Return a copy of this rank's points, or of all points on every rank, which is collective."""
    import xarray  # It takes half a second.

    grid = field.grid
    if whole:
        chosen = [range(size) for size in grid.sizes]
        values = grid.comm.bcast(gathered(field, chosen))
    else:
        chosen, values = [range(*ends) for ends in grid.ranges], np.array(field)
    dims = axis_names(grid.dim, labels.names)
    lines = {name: axis.at(at) for name, axis, at in zip(dims, labels.axes, chosen, strict=True)}
    return xarray.Dataset(
        {name: (dims[::-1], values[..., index]) for index, name in enumerate(labels.names)},
        lines if time is None else {unused_name("time", labels.names): time, **lines},
    )
