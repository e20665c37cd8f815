"""Where a grid's points lie in space."""

from typing import Any

import torch

from petsctorch.grid.grid import Grid
from petsctorch.models.arguments import real_tensor


class Mesh:
    """Equal cells on a box. A periodic axis has points at i h; any other at (i + ½) h, the centres
    of cells whose outer faces are the boundary. Tuples are in (x, y, z) order.
    """

    def __init__(self, grid: Grid, lengths: Any, origin: Any) -> None:
        self.grid = grid
        self.lengths = self._per_axis(lengths, "lengths")
        if min(self.lengths) <= 0:
            raise ValueError(f"lengths must be positive, not {lengths!r}")
        self.spacing = tuple(
            length / size for length, size in zip(self.lengths, grid.sizes, strict=True)
        )
        self.origin = self._per_axis(origin, "origin")
        self.first_point = tuple(
            start + (0 if periodic else h / 2)
            for start, h, periodic in zip(self.origin, self.spacing, grid.periodic, strict=True)
        )

    def _per_axis(self, given: Any, name: str) -> tuple[float, ...]:
        values = real_tensor(given, name)
        if values.shape not in ((), (self.grid.dim,)) or not values.isfinite().all():
            raise ValueError(f"{name} must be a finite number, or {self.grid.dim}, not {given!r}")
        return tuple(values.expand(self.grid.dim).tolist())

    def array_axis(self, axis: int) -> int:
        """Return where an axis stands in (z, y, x) arrays."""
        return self.grid.dim - 1 - axis

    def points(self, faces_along: int | None = None) -> torch.Tensor:
        """Return the owned points, (nz, ny, nx, dim), or the faces between and around them."""
        lines = []
        for axis, (start, stop) in enumerate(self.grid.ranges):
            places = torch.arange(start, stop + (axis == faces_along), dtype=torch.float64)
            if axis == faces_along:
                places -= 0.5
                # Both cells at the seam must see one face, or the fluxes would not cancel.
                if self.grid.periodic[axis]:
                    places %= self.grid.sizes[axis]
            lines.append(self.first_point[axis] + places * self.spacing[axis])
        return torch.stack(torch.meshgrid(lines[::-1], indexing="ij")[::-1], dim=-1)

    def cell_name(self, index: int) -> tuple[int, ...]:
        """Return the global (i, j, k) of this rank's `index`th cell."""
        name = []
        for start, stop in self.grid.ranges:
            index, place = divmod(index, stop - start)
            name.append(start + place)
        return tuple(name)
