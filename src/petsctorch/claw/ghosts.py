"""Keep each rank's ghosted array a window on the array that serial PyClaw would hold.

A Field's exchange leaves alone all that lies beyond the domain. PyClaw computes with those
cells, in its corners and between its sweeps, so here whole layers travel, ghosts and all, along
one axis after another. Arrays have PyClaw's shape, (values, nx + 2 ghost, ny + 2 ghost, ...),
and are NumPy's, or tensors in Fortran order on a device.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from petsctorch.grid.exchange_plan import ExchangePlan, faces
from petsctorch.grid.grid import Grid
from petsctorch.grid.layout import Layout


def exchange(partition: Grid, array: Any, ghost: int, axes: Iterable[int] | None = None) -> None:
    """Fill the ghost layers that face another rank, along all axes or the given. Collective."""
    for axis in range(partition.dim) if axes is None else axes:
        if partition.proc_sizes[axis] > 1:
            _fill(partition, array, _between_ranks, ghost, axis)


def exchange_between_sweeps(partition: Grid, array: Any, ghost: int, axis: int) -> None:
    """Prepare for the sweep along `axis`, after the one before it. Collective."""
    # A sweep leaves ghosts behind the cells they mirror: those at its ends, and in 3D the outer
    # layer beside it. The next sweep would make that an error at each seam.
    exchange(partition, array, ghost, (axis - 1, axis))


def wrap(partition: Grid, array: Any, ghost: int, axis: int, *, lower: bool) -> None:
    """Fill the ghosts at one end of an axis that is split from its other end. Collective."""
    _fill(partition, array, _round_the_period, ghost, axis, lower)


def fill_end(
    array: Any, ghost: int, axis: int, is_lower: bool, is_wall: bool, turned: Any = None
) -> None:
    """Extrapolate or mirror a tensor as PyClaw would, but all layers in one launch.

    A wall changes the sign of the values that `turned` indexes.
    """
    start = 0 if is_lower else array.shape[axis + 1] - ghost
    layers = array.narrow(axis + 1, start, ghost)
    if is_wall:
        inside = array.narrow(axis + 1, start + (ghost if is_lower else -ghost), ghost)
        layers.copy_(inside.flip(axis + 1))
    else:
        layers.copy_(array.narrow(axis + 1, ghost if is_lower else start - 1, 1))
    if turned is not None:
        layers[turned] *= -1


def _between_ranks(layout: Layout, ghost: int, axis: int) -> ExchangePlan:
    dim = len(layout.sizes)
    return ExchangePlan(layout, [(ghost, ghost)] * dim, faces(dim, [axis]), whole_layers=True)


def _round_the_period(layout: Layout, ghost: int, axis: int, lower: bool) -> ExchangePlan:
    dim = len(layout.sizes)
    ring = dataclasses.replace(layout, periodic=tuple(a == axis for a in range(dim)))
    end = faces(dim, [axis])[0 if lower else 1]
    return ExchangePlan(ring, [(ghost, ghost)] * dim, [end], whole_layers=True).keep_only_wraps()


def _fill(partition: Grid, array: Any, plan: Callable[..., ExchangePlan], *arguments: int) -> None:
    halo = partition._halo(plan, *arguments)
    if not isinstance(array, np.ndarray):
        from petsctorch.bridge.halo import TensorHalo

        ghosted = array.permute(*reversed(range(array.ndim)))
        TensorHalo(halo, ghosted, array.device).exchange(ghosted)
        return
    ordered = np.asfortranarray(array)  # The solvers' own arrays already are.
    halo.exchange(ordered.T)
    if ordered is not array:
        array[...] = ordered
