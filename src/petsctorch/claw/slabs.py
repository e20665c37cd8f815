"""Move slabs of a shared array, of shape (values, nx, ny, nz), to and from rank 0."""

import math
from collections.abc import Iterator

import numpy as np

from petsctorch.grid.grid import Grid

_SLAB_VALUES = 1 << 17

# The (start, stop) of some cells along each axis.
Box = tuple[tuple[int, int], ...]


def slab_boxes(sizes: tuple[int, ...], values: int, axis: int) -> Iterator[Box]:
    """Cut a patch across an axis into slabs of about 1 MiB, or of one layer if that is more."""
    layers = max(1, _SLAB_VALUES * sizes[axis] // (values * math.prod(sizes)))
    for start in range(0, sizes[axis], layers):
        span = (start, min(start + layers, sizes[axis]))
        yield tuple(span if other == axis else (0, size) for other, size in enumerate(sizes))


def box_shape(values: int, box: Box) -> tuple[int, ...]:
    """Return the shape of the array that holds a box."""
    return (values, *(stop - start for start, stop in box))


def part_of(holder: Box, wanted: Box) -> tuple[slice, ...]:
    """Return the index, in an array that holds one box, of the cells it shares with another."""
    return (
        slice(None),
        *(
            slice(max(low - start, 0), max(high - start, 0))
            for (start, _), (low, high) in zip(holder, wanted, strict=True)
        ),
    )


def gather(partition: Grid, array: np.ndarray, box: Box) -> np.ndarray | None:
    """Return a box of the shared array on rank 0, and None elsewhere. Collective."""
    pieces = partition.comm.gather(array[part_of(partition.ranges, box)])
    if pieces is None:
        return None
    slab = np.empty(box_shape(len(array), box), order="F")
    for rank, piece in enumerate(pieces):
        slab[part_of(box, partition.ranges_of(rank))] = piece
    return slab


def scatter(partition: Grid, array: np.ndarray, box: Box, slab: np.ndarray | None) -> None:
    """Store rank 0's `slab` in a box of the shared array. Collective."""
    comm, pieces = partition.comm, None
    if slab is not None:
        pieces = [slab[part_of(box, partition.ranges_of(rank))] for rank in range(comm.size)]
    array[part_of(partition.ranges, box)] = comm.scatter(pieces)


def gather_whole(partition: Grid, array: np.ndarray) -> np.ndarray | None:
    """Return a copy of the whole shared array on rank 0, and None elsewhere. Collective."""
    everything = tuple((0, size) for size in partition.sizes)
    whole = None if partition.comm.rank else np.empty(box_shape(len(array), everything), order="F")
    for box in slab_boxes(partition.sizes, len(array), partition.dim - 1):
        slab = gather(partition, array, box)
        if whole is not None:
            whole[part_of(everything, box)] = slab
    return whole
