"""Arrays over a rank's box of a level, and views of them at regularly spaced points."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from petsctorch.codegen.streams import Shifts
from petsctorch.codegen.waves import Layered, Sliceable
from petsctorch.codegen.waves import Step as Step
from petsctorch.kernels.pages import allocate

# Tuples go from the fastest axis, which any lines follow, to the slowest; shapes the other way.
Triple = tuple[int, ...]
Points = tuple[range, ...]  # in the whole grid's coordinates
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

    def at(self, points: Points) -> "Window":
        """Return the views at `points`, which share memory."""
        between_planes, z, y, _ = self.data.stride()
        i, j, k = (along.start - corner for along, corner in zip(points, self._corner, strict=True))
        first, steps = i + j * y + k * z, (z * points[2].step, y * points[1].step, points[0].step)
        return Window(
            self.data,
            shape_of(points),
            steps,
            lambda plane, by: first + plane * between_planes + by[0] + by[1] * y + by[2] * z,
        )


@dataclass(slots=True)
class Window:
    """A `Source` whose views differ only in their offsets in the storage of `data`."""

    data: Tensor
    shape: Triple
    strides: Triple
    offset_of: Callable[[int, Triple], int]

    def __call__(self, plane: int, by: Triple) -> Tensor:
        return self.data.as_strided(self.shape, self.strides, self.offset_of(plane, by))

    def shifts(self, places: Sequence[tuple[int, Triple]]) -> Shifts:
        return Shifts(self(*places[0]), list(itertools.starmap(self.offset_of, places)))

    def turned(self, dimensions: Sequence[int]) -> "Window":
        """Return the views, permuted."""
        shape, strides = (tuple(each[d] for d in dimensions) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def renumbered(self, place_of: Callable[[int, Triple], tuple[int, Triple]]) -> "Window":
        return replace(self, offset_of=lambda plane, by: self.offset_of(*place_of(plane, by)))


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

    @property
    def axes(self) -> Triple:
        """Those that have more than one point, slowest first."""
        return tuple(axis for axis in (2, 1, 0) if self.sizes[axis] > 1)

    def has_seam(self, axis: int) -> bool:
        """Say whether an axis is a ring of odd length, whose points do not pair up."""
        return self.periodic[axis] and self.sizes[axis] % 2 == 1

    def has_neighbours(self, axis: int) -> bool:
        """Say whether ghosts along an axis are ever filled. All ranks with points agree."""
        return self.periodic[axis] or len(self.box[axis]) < self.sizes[axis]

    def grown(self, widths: Triple) -> Points:
        """Return the box with those of its ghosts that are points of the grid."""
        return tuple(
            range(own.start - width, own.stop + width)
            if periodic
            else range(max(own.start - width, 0), min(own.stop + width, size))
            for own, width, size, periodic in zip(
                self.box, widths, self.sizes, self.periodic, strict=True
            )
        )

    def layered(self, kernels: Sequence[Sliceable], points: Points, reach: Triple) -> Layered:
        """Return the step of kernels on a box whose points lie at `points` of this grid."""
        slowest = max(self.axes, default=0)
        return Layered(kernels, self, points[slowest], reach[slowest])

    def onward(self, axis: int, points: range, upwards: int = True) -> Source:
        """Return 1 for the points along an axis that have a next one, and otherwise 0."""
        own = torch.arange(points.start, points.stop, points.step, device=self.device)
        exists = (own != (self.sizes[axis] - 1 if upwards else 0)) | self.periodic[axis]
        return in_planes(exists.float().view(1, -1, *(1,) * axis))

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
