"""Arrays over a rank's box of a level, and views of them at regularly spaced points."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from petsctorch.kernels.pages import allocate

# Tuples go from the lines' axis to the slowest one, and shapes the other way.
Triple = tuple[int, ...]
Points = tuple[range, ...]  # in the whole grid's coordinates
Step = Callable[[], object]
# Gives the view of a plane at some points, moved by an offset.
Source = Callable[[int, Triple], Tensor]

HERE = (0, 0, 0)


class Planes:
    """`count` arrays of zeros over a box and `widths` of ghosts, in one storage.

    Attributes:
        exchanges: The steps, one or none, that fill the ghosts. Collective. Ghosts beyond an edge
            that is not periodic stay zero.
    """

    def __init__(
        self, count: int, box: Points, widths: Triple, dtype: torch.dtype, device: torch.device
    ) -> None:
        extents = [len(along) + 2 * width for along, width in zip(box, widths, strict=True)]
        shape = extents[::-1] if all(box) else (0, 0, 0)
        self.data = allocate((count, *shape), dtype, device).zero_()
        self._corner = [along.start - width for along, width in zip(box, widths, strict=True)]
        self.owned = self.data[
            :, *(slice(w, w + len(a)) for a, w in zip(box[::-1], widths[::-1], strict=True))
        ]
        self.exchanges: list[Step] = []

    def exchange(self) -> None:
        for step in self.exchanges:
            step()

    def at(self, points: Points) -> Source:
        """Return the views at `points`, which share memory."""
        data, (between_planes, *strides) = self.data, self.data.stride()
        z, y, _ = strides
        places = zip(points, self._corner, strides[::-1], strict=True)
        first = sum((along.start - corner) * stride for along, corner, stride in places)
        shape, steps = shape_of(points), (z * points[2].step, y * points[1].step, points[0].step)
        return lambda plane, by: data.as_strided(
            shape, steps, first + plane * between_planes + by[0] + by[1] * y + by[2] * z
        )


@dataclass(frozen=True)
class Space:
    """A level's grid, and this rank's box of it, which may be empty."""

    sizes: Triple
    periodic: tuple[bool, ...]
    box: Points
    device: torch.device
    # Gives the `exchanges` for the data of Planes with some widths.
    exchanges_for: Callable[[Tensor, Triple], list[Step]]

    def planes(self, count: int, widths: Triple, dtype: torch.dtype) -> Planes:
        planes = Planes(count, self.box, widths, dtype, self.device)
        if planes.data.numel() and any(widths):
            planes.exchanges = self.exchanges_for(planes.data, widths)
        return planes

    def landing(self, axis: int, steps: int) -> int | None:
        """Return an offset within one period, or None if it leaves the grid from every point."""
        if abs(steps) < (size := self.sizes[axis]):
            return steps
        return int(math.fmod(steps, size)) if self.periodic[axis] else None


def shape_of(points: Points) -> Triple:
    return tuple(map(len, points[::-1]))


def replaced(entries: tuple, axis: int, entry: object) -> tuple:
    return (*entries[:axis], entry, *entries[axis + 1 :])


def along(axis: int, steps: int, offset: Triple = HERE) -> Triple:
    """Return `offset`, moved along an axis."""
    return replaced(offset, axis, offset[axis] + steps)


def every(period: int, phase: int, among: range) -> range:
    """Return the numbers in a contiguous range that leave `phase` when divided by `period`."""
    return range(among.start + (phase - among.start) % period, among.stop, period)


def one_ghost(axes: Collection[int]) -> Triple:
    return tuple(int(axis in axes) for axis in range(3))


def in_planes(planes: Tensor | Sequence[Tensor]) -> Source:
    """Return the source whose planes are `planes[plane]`."""
    return lambda plane, _: planes[plane]
