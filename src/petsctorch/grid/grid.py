"""A structured grid that is only a partition."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike
from petsc4py import PETSc

from petsctorch.grid.communicators import channels_of, free_dropped_objects, user_comm
from petsctorch.grid.exchange_plan import ExchangePlan, faces
from petsctorch.grid.field import Field
from petsctorch.grid.halo import Halo
from petsctorch.grid.layout import Layout
from petsctorch.grid.limits import require_indexable
from petsctorch.runtime.partition import (
    grid_sizes,
    partition,
    periodic_axes,
    require_room_for_ghosts,
    whole_number,
)
from petsctorch.runtime.together import failing_together, require_same


class Grid:
    """The partition of a 1D, 2D or 3D grid that a DMDA would choose, with no DMDA built.

    Tuples with one entry per axis are in (x, y, z) order, as in a DMDA. Only `shape` and `slices`,
    which describe arrays, are in (z, y, x) order. A grid holds no PETSc object, so any rank may
    drop it at any time.

    Args:
        sizes: Points along each axis.
        periodic: For all axes, or for each.
        comm: A PETSc or mpi4py communicator; by default PETSc's. Creation is collective on it.
        proc_sizes: Ranks along each axis; None leaves an axis open.
        ownership_ranges: For each axis, the number of points that each rank along it owns.
    """

    def __init__(
        self,
        sizes: int | Iterable[int],
        *,
        periodic: bool | Iterable[bool] = False,
        comm: Any = None,
        proc_sizes: Sequence[int | None] | None = None,
        ownership_ranges: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self._comm = comm = user_comm(comm)
        with failing_together(comm):
            self.sizes = grid_sizes(sizes)
            self.dim = len(self.sizes)
            self.periodic = periodic_axes(periodic, self.dim)
            require_indexable(self.sizes, 1)
            self.ownership_ranges = partition(self.sizes, comm.size, proc_sizes, ownership_ranges)
        require_same(
            comm,
            "Grid",
            sizes=self.sizes,
            periodic=self.periodic,
            ownership_ranges=self.ownership_ranges,
        )
        self._channels = channels_of(comm)
        free_dropped_objects(comm)
        self._halos: dict[Hashable, Halo] = {}
        self._layout = layout = Layout(self.ownership_ranges, self.periodic, comm.rank)
        self.proc_sizes = tuple(map(len, self.ownership_ranges))
        self.proc_coords, self.ranges, self.shape = layout.place, layout.ranges, layout.shape
        self.slices = tuple(slice(start, stop) for start, stop in reversed(self.ranges))

    @classmethod
    def from_dmda(cls, dmda: PETSc.DMDA) -> Self:
        """Return the grid with a DMDA's partition and periodic axes. Collective."""
        layout = Layout.of_dmda(dmda)
        return cls(
            layout.sizes, periodic=layout.periodic, comm=dmda.comm, ownership_ranges=layout.splits
        )

    @property
    def comm(self) -> MPI.Intracomm:
        """The grid's communicator, as mpi4py's."""
        self._channels.require_open()
        return self._comm

    def field(
        self,
        dof: int = 1,
        ghost: int = 0,
        *,
        stencil: str = "box",
        dtype: DTypeLike | None = None,
        ghosted: np.ndarray | None = None,
    ) -> Field:
        """Return a Field of zeros, or one that shares the memory of `ghosted`. Collective.

        Args:
            dof: Values at each point.
            ghost: Layers of ghost points on every side.
            stencil: An exchange fills edges and corners under "box", only faces under "star".
            dtype: By default PETSc's scalar type, or that of `ghosted`.
            ghosted: A C-contiguous array of shape (nz + 2 ghost, ny + 2 ghost, nx + 2 ghost, dof).
        """
        with failing_together(self.comm):
            field = Field(self, dof, ghost, stencil=stencil, dtype=dtype, ghosted=ghosted)
        agreed = {"dof": dof, "ghost": ghost, "stencil": stencil, "dtype": field.dtype.name}
        require_same(self.comm, "Grid.field", grid=repr(self), **agreed)
        return field

    def _field_halo(self, ghost: int, stencil: str = "box") -> Halo:
        """Return the halo that all Fields with these ghosts share. Not collective."""
        return self._halo(_plan_for_fields, whole_number("ghost", ghost, 0), stencil)

    def _halo(self, plan: Callable[..., ExchangePlan], *arguments: Hashable) -> Halo:
        """Return the halo of `plan(layout, *arguments)`, which is planned once. Not collective."""
        key = plan, arguments
        if key not in self._halos:
            self._halos[key] = Halo(plan(self._layout, *arguments), self._channels.open_private)
        return self._halos[key]

    def ranges_of(self, rank: int) -> tuple[tuple[int, int], ...]:
        """Return the (start, stop) along each axis of the points that a rank owns."""
        if not 0 <= rank < math.prod(self.proc_sizes):
            raise ValueError(f"there is no rank {rank} among {math.prod(self.proc_sizes)}")
        return dataclasses.replace(self._layout, rank=rank).ranges

    def neighbour(self, axis: int, step: int) -> int | None:
        """Return the rank `step` places along an axis (0 is x), or None past a closed edge."""
        place = list(self.proc_coords)
        place[axis] += step
        if not (self.periodic[axis] or 0 <= place[axis] < self.proc_sizes[axis]):
            return None
        place[axis] %= self.proc_sizes[axis]
        return self._layout.rank_at(place)

    def axis_comm(self, axis: int) -> MPI.Intracomm:
        """Return the ranks in line with this one along an axis, in order. Collective.

        The communicator is shared and freed with the grid's own: do not free it.
        """
        self._channels.require_open()
        return self._channels.line(self._layout.rank_strides[axis], self.proc_sizes[axis])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Grid):
            return NotImplemented
        return (
            self._channels is other._channels
            and self.ownership_ranges == other.ownership_ranges
            and self.periodic == other.periodic
        )

    def __hash__(self) -> int:
        return hash((self.ownership_ranges, self.periodic))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A grid never changes.

    def __repr__(self) -> str:
        return f"Grid({self.sizes}, periodic={self.periodic}, proc_sizes={self.proc_sizes})"


@functools.lru_cache(maxsize=4)  # Planning takes as long as making the Grid.
def _plan_for_fields(layout: Layout, ghost: int, stencil: str) -> ExchangePlan:
    if stencil not in ("box", "star"):
        raise ValueError(f'stencil must be "box" or "star", not {stencil!r}')
    # A plan needs no such room, but the DMDA that matches a Field does.
    require_room_for_ghosts(layout.splits, layout.periodic, ghost)
    dim = len(layout.splits)
    return ExchangePlan(layout, [(ghost, ghost)] * dim, None if stencil == "box" else faces(dim))
