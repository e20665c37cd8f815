"""Keep each rank's ghosted array a window on the array that serial PyClaw would hold.

A Field's exchange leaves alone all that lies beyond the domain. PyClaw computes with those
cells, in its corners and between its sweeps, so here whole layers travel, ghosts and all.
Arrays have PyClaw's shape, (values, nx + 2 ghost, ny + 2 ghost, nz + 2 ghost).
"""

from collections.abc import Iterable

import numpy as np
from mpi4py import MPI

from petsctorch.grid.grid import Grid


def exchange(
    partition: Grid, array: np.ndarray, ghost: int, axes: Iterable[int] | None = None
) -> None:
    """Fill the ghost layers that face another rank, along all axes or the given. Collective."""
    for axis in range(partition.dim) if axes is None else axes:
        if partition.proc_sizes[axis] > 1:
            place, ranks = partition.proc_coords[axis], partition.proc_sizes[axis]
            below = place - 1 if place else MPI.PROC_NULL
            above = place + 1 if place + 1 < ranks else MPI.PROC_NULL
            _fill(partition, array, ghost, axis, lower=True, source=below, target=above)
            _fill(partition, array, ghost, axis, lower=False, source=above, target=below)


def wrap(partition: Grid, array: np.ndarray, ghost: int, axis: int, *, lower: bool) -> None:
    """Fill the ghosts at one end of an axis that is split from its other end. Collective."""
    place, last = partition.proc_coords[axis], partition.proc_sizes[axis] - 1
    taker, giver = (0, last) if lower else (last, 0)
    source = giver if place == taker else MPI.PROC_NULL
    target = taker if place == giver else MPI.PROC_NULL
    _fill(partition, array, ghost, axis, lower=lower, source=source, target=target)


def _fill(
    partition: Grid,
    array: np.ndarray,
    ghost: int,
    axis: int,
    *,
    lower: bool,
    source: int,
    target: int,
) -> None:
    """Fill the ghosts on one side from `source`, and serve the same side of `target`."""
    before = (slice(None),) * (axis + 1)
    ghosts = array[(*before, slice(ghost) if lower else slice(-ghost, None))]
    edge = array[(*before, slice(-2 * ghost, -ghost) if lower else slice(ghost, 2 * ghost))]
    # Layers of the last axis are contiguous, and travel with no copy.
    outgoing = None if target == MPI.PROC_NULL else np.asfortranarray(edge)
    incoming = None
    if source != MPI.PROC_NULL:
        incoming = ghosts if ghosts.flags.f_contiguous else np.empty_like(ghosts, order="F")
    partition.axis_comm(axis).Sendrecv(outgoing, target, recvbuf=incoming, source=source)
    if incoming is not None and incoming is not ghosts:
        ghosts[...] = incoming
