"""Where a grid's points lie in space."""

from collections.abc import Mapping
from typing import Any

import torch

from petsctorch.grid.grid import Grid
from petsctorch.models.arguments import real_tensor
from petsctorch.runtime.partition import AXIS_NAMES

# The power of the radius by which faces grow, and the most axes.
_SYMMETRIES = {None: (0, 3), "cylindrical": (1, 2), "spherical": (2, 1)}


class Mesh:
    """Cells on a box. A periodic axis of equal cells has points at i h; any other at the centres of
    cells whose outer faces are the boundary. Tuples are in (x, y, z) order.

    Attributes:
        edges: All the faces' positions along a stretched axis, and None for any other.
        spacing: The cells' width; along a stretched axis, their mean width.
        radial_power: The power of x by which the area of a face grows.
    """

    def __init__(
        self, grid: Grid, lengths: Any, origin: Any, edges: Any = None, symmetry: str | None = None
    ) -> None:
        self.grid = grid
        self.edges = self._checked_edges({} if edges is None else edges)
        box = zip(self._per_axis(origin, "origin"), self._per_axis(lengths, "lengths"), strict=True)
        self.origin, self.lengths = zip(
            *(
                given if own is None else (float(own[0]), float(own[-1] - own[0]))
                for given, own in zip(box, self.edges, strict=True)
            ),
            strict=True,
        )
        if min(self.lengths) <= 0:
            raise ValueError(f"lengths must be positive, not {lengths!r}")
        self.spacing = tuple(
            length / size for length, size in zip(self.lengths, grid.sizes, strict=True)
        )
        self.first_point = tuple(
            start + (0 if periodic else h / 2) if own is None else float(own[:2].mean())
            for start, h, periodic, own in zip(
                self.origin, self.spacing, grid.periodic, self.edges, strict=True
            )
        )
        self.radial_power = self._checked_symmetry(symmetry)

    def _per_axis(self, given: Any, name: str) -> tuple[float, ...]:
        values = real_tensor(given, name)
        if values.shape not in ((), (self.grid.dim,)) or not values.isfinite().all():
            raise ValueError(f"{name} must be a finite number, or {self.grid.dim}, not {given!r}")
        return tuple(values.expand(self.grid.dim).tolist())

    def _checked_edges(self, given: Any) -> tuple[torch.Tensor | None, ...]:
        names = list(AXIS_NAMES[: self.grid.dim])
        if not isinstance(given, Mapping) or not given.keys() <= set(names):
            raise ValueError(f"edges must map some of {names} to positions, not be {given!r}")
        found = {name: real_tensor(given[name], "edges").cpu().clone() for name in given}
        for name, edges in found.items():
            count = self.grid.sizes[names.index(name)] + 1
            if edges.shape != (count,):
                raise ValueError(
                    f"the edges along {name} have shape {tuple(edges.shape)}, but the whole grid's "
                    f"{count - 1} cells have {count}"
                )
            if not (edges.isfinite().all() and (edges.diff() > 0).all()):
                raise ValueError(f"the edges along {name} must be finite and rise, not {edges}")
        return tuple(map(found.get, names))

    def _checked_symmetry(self, symmetry: str | None) -> int:
        if symmetry not in _SYMMETRIES:
            raise ValueError(f'symmetry must be "cylindrical" or "spherical", not {symmetry!r}')
        power, most = _SYMMETRIES[symmetry]
        if self.grid.dim > most:
            raise ValueError(f"a {symmetry} grid has at most {most} axes, not {self.grid.dim}")
        if power and (self.grid.periodic[0] or self.origin[0] < 0):
            raise ValueError(f"x is the radius of a {symmetry} grid: not periodic, nor below 0")
        return power

    def array_axis(self, axis: int) -> int:
        """Return where an axis stands in (z, y, x) arrays."""
        return self.grid.dim - 1 - axis

    def indices(self, axis: int, reach: int = 0) -> torch.Tensor:
        """Return the numbers of this rank's cells and `reach` more each way, round a period."""
        start, stop = self.grid.ranges[axis]
        indices = torch.arange(start - reach, stop + reach)
        return indices % self.grid.sizes[axis] if self.grid.periodic[axis] else indices

    def mirrored(self, axis: int, indices: torch.Tensor) -> torch.Tensor:
        """Return the cells whose images beyond the boundary `indices` are, or those themselves."""
        return indices.maximum(-1 - indices).minimum(2 * self.grid.sizes[axis] - 1 - indices)

    def centres(self, axis: int, indices: torch.Tensor) -> torch.Tensor:
        """Return the points of some cells along an axis, which may lie beyond the boundary."""
        if (edges := self.edges[axis]) is None:
            return self.first_point[axis] + indices.double() * self.spacing[axis]
        inside = self.mirrored(axis, indices)
        centres = (edges[inside] + edges[inside + 1]) / 2
        return centres.where(inside == indices, 2 * edges[-(indices > 0).long()] - centres)

    def widths(self, axis: int, indices: torch.Tensor) -> torch.Tensor:
        if (edges := self.edges[axis]) is None:
            return torch.full(indices.shape, self.spacing[axis], dtype=torch.float64)
        return edges.diff()[self.mirrored(axis, indices)]

    def faces(self, axis: int) -> torch.Tensor:
        """Return the faces between and around this rank's cells along an axis."""
        start, stop = self.grid.ranges[axis]
        if (edges := self.edges[axis]) is not None:
            return edges[start : stop + 1]
        places = torch.arange(start, stop + 1, dtype=torch.float64) - 0.5
        # Both cells at the seam must see one face, or the fluxes would not cancel.
        if self.grid.periodic[axis]:
            places %= self.grid.sizes[axis]
        return self.first_point[axis] + places * self.spacing[axis]

    def points(self, faces_along: int | None = None) -> torch.Tensor:
        """Return the owned points, (nz, ny, nx, dim), or the faces between and around them."""
        return points_of(
            [
                self.faces(axis) if axis == faces_along else self.centres(axis, self.indices(axis))
                for axis in range(self.grid.dim)
            ]
        )

    def volumes(self) -> torch.Tensor:
        """Return the owned cells' volumes, (nz, ny, nx): whole rings or shells if x is a radius."""
        lines = [self.widths(axis, self.indices(axis)) for axis in range(self.grid.dim)]
        if power := self.radial_power:
            lines[0] = (self.faces(0) ** (power + 1)).diff() * (2 * power * torch.pi / (power + 1))
        return points_of(lines).prod(dim=-1)

    def cell_name(self, index: int) -> tuple[int, ...]:
        """Return the global (i, j, k) of this rank's `index`th cell."""
        name = []
        for start, stop in self.grid.ranges:
            index, place = divmod(index, stop - start)
            name.append(start + place)
        return tuple(name)


def points_of(lines: list[torch.Tensor]) -> torch.Tensor:
    """Return (nz, ny, nx, dim), the product of lines along x, y and z."""
    return torch.stack(torch.meshgrid(lines[::-1], indexing="ij")[::-1], dim=-1)
