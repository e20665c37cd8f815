"""Move slabs of a shared array, of shape (values, nx, ny, nz), to and from rank 0."""

import itertools
from collections.abc import Iterator

import numpy as np

from petsctorch.grid.grid import Grid
from petsctorch.runtime.together import failing_together

_SLAB_VALUES = 1 << 17

# The (start, stop) of some cells along each axis.
Box = tuple[tuple[int, int], ...]


def slab_boxes(sizes: tuple[int, ...], values: int, order: str = "F") -> Iterator[Box]:
    """Cut a patch into boxes of up to 1 MiB, whose cells follow one another in this order."""
    if order == "C":
        yield from (box[::-1] for box in slab_boxes(sizes[::-1], values))
        return
    cuts = []
    room = max(1, _SLAB_VALUES // values)
    for size in sizes:
        cuts.append(range(0, size, min(room, size)))
        room = max(1, room // size)
    for starts in itertools.product(*cuts[::-1]):
        yield tuple(
            (start, min(start + cut.step, cut.stop))
            for start, cut in zip(starts[::-1], cuts, strict=True)
        )


def box_shape(values: int, box: Box) -> tuple[int, ...]:
    """Return the shape of the array that holds a box."""
    return (values, *(stop - start for start, stop in box))


def _part_of(holder: Box, wanted: Box) -> tuple[slice, ...]:
    """Return the index, in an array that holds one box, of the cells it shares with another."""
    return (
        slice(None),
        *(
            slice(max(low - start, 0), max(high - start, 0))
            for (start, _), (low, high) in zip(holder, wanted, strict=True)
        ),
    )


def in_whole(box: Box) -> tuple[slice, ...]:
    """Return the index of a box in an array over the whole patch."""
    return (slice(None), *itertools.starmap(slice, box))


def gather(partition: Grid, array: np.ndarray, box: Box) -> np.ndarray | None:
    """Return a box of the shared array on rank 0, and None elsewhere. Collective."""
    pieces = partition.comm.gather(array[_part_of(partition.ranges, box)])
    if pieces is None:
        return None
    slab = np.empty(box_shape(len(array), box), order="F")
    for rank, piece in enumerate(pieces):
        slab[_part_of(box, partition.ranges_of(rank))] = piece
    return slab


def scatter(partition: Grid, array: np.ndarray, box: Box, slab: np.ndarray | None) -> None:
    """Store rank 0's `slab` in a box of the shared array. Collective."""
    comm, pieces = partition.comm, None
    if slab is not None:
        pieces = [slab[_part_of(box, partition.ranges_of(rank))] for rank in range(comm.size)]
    array[_part_of(partition.ranges, box)] = comm.scatter(pieces)


def gather_whole(partition: Grid, array: np.ndarray) -> np.ndarray | None:
    """Return a copy of the whole shared array on rank 0, and None elsewhere. Collective."""
    with failing_together(partition.comm):
        whole = None if partition.comm.rank else np.empty((len(array), *partition.sizes), order="F")
    for box in slab_boxes(partition.sizes, len(array)):
        slab = gather(partition, array, box)
        if whole is not None:
            whole[in_whole(box)] = slab
    return whole
