"""The one description of a partition: each rank's box, and each point's row in a matrix."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from petsc4py import PETSc

_ATTRIBUTE = "petsctorch_layout"


@dataclass(frozen=True)
class Layout:
    """A grid cut into one box per rank and numbered as a DMDA is. Tuples are in (x, y, z) order.

    A Grid adds a communicator. With none, PETSc's objects can keep a layout. A box may be empty.
    """

    splits: tuple[tuple[int, ...], ...]  # along each axis, the points of each rank
    periodic: tuple[bool, ...]
    rank: int

    @classmethod
    def of(cls, splits: Sequence[Sequence[int]], periodic: Sequence[bool], rank: int) -> "Layout":
        return cls(tuple(tuple(map(int, split)) for split in splits), tuple(periodic), rank)

    @classmethod
    def of_dmda(cls, da: PETSc.DMDA) -> "Layout":
        periodic = [kind == PETSc.DM.BoundaryType.PERIODIC for kind in da.getBoundaryType()]
        return cls.of(da.getOwnershipRanges(), periodic, da.comm.rank)

    @staticmethod
    def attached_to(mat: PETSc.Mat) -> "Layout | None":
        return mat.getAttr(_ATTRIBUTE)

    def attach_to(self, mat: PETSc.Mat) -> None:
        mat.setAttr(_ATTRIBUTE, self)

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(sum, self.splits))

    @functools.cached_property
    def place(self) -> tuple[int, ...]:
        """This rank's position among the ranks along each axis."""
        return tuple(
            self.rank // stride % len(split)
            for stride, split in zip(self.rank_strides, self.splits, strict=True)
        )

    @functools.cached_property
    def rank_strides(self) -> tuple[int, ...]:
        """How far apart the ranks of neighbouring boxes are along each axis."""
        return tuple(math.prod(map(len, self.splits[:axis])) for axis in range(len(self.splits)))

    @functools.cached_property
    def starts(self) -> tuple[tuple[int, ...], ...]:
        """Along each axis, each rank's first point, and then the size."""
        return tuple((0, *itertools.accumulate(split)) for split in self.splits)

    @functools.cached_property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        along_axes = zip(self.starts, self.place, strict=True)
        return tuple((starts[at], starts[at + 1]) for starts, at in along_axes)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The owned points as an array's shape: (nz, ny, nx)."""
        return tuple(stop - start for start, stop in reversed(self.ranges))

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    def rank_at(self, place: Sequence[int]) -> int:
        """Return the rank at a position among the ranks."""
        return sum(at * stride for at, stride in zip(place, self.rank_strides, strict=True))

    def wraps_onto_itself(self, axis: int) -> bool:
        """Say whether an axis is periodic and lies on one rank."""
        return self.periodic[axis] and len(self.splits[axis]) == 1

    def owned_part(self) -> "Layout":
        """Return this rank's box as a grid of its own."""
        periodic = [self.wraps_onto_itself(axis) for axis in range(len(self.splits))]
        return Layout.of([[extent] for extent in reversed(self.shape)], periodic, 0)

    def ranks_along(self, axis: int) -> list[int]:
        """Return, in order, the ranks that own pieces of this rank's lines along `axis`."""
        step = self.rank_strides[axis]
        first = self.rank - step * self.place[axis]
        return [first + step * at for at, points in enumerate(self.splits[axis]) if points]

    def numbers(self, coordinates: Sequence[Any]) -> np.ndarray:
        """Return the block rows of points whose coordinates broadcast, and wrap round edges."""
        before: Any = 0  # the points of lower ranks
        inside: Any = 0
        box_points: Any = 1
        across = itertools.accumulate((1, *self.sizes), lambda a, b: a * b)
        for axis, (split, points_below) in enumerate(zip(self.splits, across, strict=False)):
            at = coordinates[axis] % sum(split)
            stops = np.cumsum(split)
            owner = np.searchsorted(stops, at, side="right")
            extent = np.asarray(split)[owner]
            start = stops[owner] - extent
            before = start * points_below + extent * before
            inside = inside + (at - start) * box_points
            box_points = box_points * extent
        return before + inside

    def coordinates_of(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Return the coordinates of any block rows, which undoes `numbers`."""
        corners, extents, box_points = [], [], 1
        for axis in reversed(range(len(self.splits))):
            starts, per_layer = (
                np.array(self.starts[axis]),
                box_points * math.prod(self.sizes[:axis]),
            )
            owner = np.searchsorted(starts, numbers // per_layer, side="right") - 1
            numbers = numbers - starts[owner] * per_layer
            corners.append(starts[owner])
            extents.append(starts[owner + 1] - starts[owner])
            box_points = box_points * extents[-1]
        found = []
        for corner, extent in zip(corners[::-1], extents[::-1], strict=True):
            numbers, within = np.divmod(numbers, extent)
            found.append(corner + within)
        return found

    def coordinates(self, owned_points: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the global coordinates of some owned points, or as an open mesh those of all."""
        if owned_points is None:
            return open_mesh([range(*owned) for owned in self.ranges])
        local = np.unravel_index(owned_points, self.shape)[::-1]
        return [start + at for (start, _), at in zip(self.ranges, local, strict=True)]

    def describe_point(self, owned_point: int) -> str:
        """Return the global coordinates of an owned point, as text."""
        return describe_coordinates([at[0] for at in self.coordinates(np.array([owned_point]))])


def describe_coordinates(point: Sequence[int]) -> str:
    return f"({', '.join('xyz'[: len(point)])}) = ({', '.join(map(str, point))})"


def open_mesh(spans: Sequence[range]) -> list[np.ndarray]:
    """Return (x, y, z) coordinates that broadcast to a box shaped (nz, ny, nx)."""
    return [
        np.arange(span.start, span.stop).reshape(-1, *(1,) * axis)
        for axis, span in enumerate(spans)
    ]


def spread(count: int, points: int) -> np.ndarray:
    """Return up to `count` of `range(points)`, by an irrational stride that follows no axis."""
    if points <= count:
        return np.arange(points)
    return (np.arange(count) * (1 + 5**0.5) / 2 % 1 * points).astype(np.int64)
