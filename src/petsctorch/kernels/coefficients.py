"""Coefficients that couple the points of a grid.

A coefficient's leading axes are the grid's, and any of them may be 1. The number of further axes
is its kind: none for a multiple of the identity, (n,) for a diagonal, (n, n) for a full block.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

SCALAR_KIND, DIAGONAL_KIND, FULL_KIND = range(3)

Corner = tuple[int, ...]


class Term(NamedTuple):
    """Add `coefficient` times a box of one (z, y, x, n) array to a box of another."""

    coefficient: torch.Tensor  # the box's three axes, perhaps with stride 0, then the kind's
    target: Corner  # the box's first point in the result
    source: int  # which of the input arrays is read
    origin: Corner  # the box's first point there
    entry: tuple[int, int] | None = None  # a scalar that is only this row and column of a block

    def box(self, corner: Corner) -> tuple[slice, ...]:
        extents = self.coefficient.shape[:3]
        return tuple(slice(at, at + extent) for at, extent in zip(corner, extents, strict=True))

    def transposed(self) -> "Term":
        """Return the term that adds to the source array, with the result as input 0."""
        full = self.coefficient.ndim == 3 + FULL_KIND
        coefficient = self.coefficient.mT if full else self.coefficient
        return Term(coefficient, self.origin, 0, self.target, self.entry and self.entry[::-1])


def as_coefficient(
    value: Any, name: str, grid: tuple[int, ...], size: int, dtype: torch.dtype
) -> torch.Tensor:
    """Return a number, array or tensor as a checked coefficient; tensors keep their memory."""
    if not isinstance(value, torch.Tensor):
        array = np.array(value)
        if array.dtype.kind not in "iufc":
            raise TypeError(f"{name} must be a number, an array or a tensor, not {value!r}")
        value = torch.from_numpy(array)
    if value.is_complex() and not dtype.is_complex:
        raise TypeError(f"{name} is {value.dtype}, but the matrix is {dtype}")
    if value.ndim == 0:
        return value.reshape((1,) * len(grid))
    leading, block = value.shape[: len(grid)], value.shape[len(grid) :]
    if (
        len(leading) < len(grid)
        or any(extent not in (1, points) for extent, points in zip(leading, grid, strict=True))
        or block not in ((), (size,), (size, size))
    ):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must be a number or have the grid's "
            f"shape {grid}, with 1 along any axis where it is constant, followed by nothing, "
            f"({size},) or ({size}, {size})"
        )
    return value


def promoted(values: torch.Tensor, grid_axes: int, kind: int, size: int) -> torch.Tensor:
    """Return a coefficient as one of `kind`, or as it is if its own kind is at least that."""
    if values.ndim == grid_axes < grid_axes + kind:
        values = values[..., None].expand(*values.shape, size)
    return torch.diag_embed(values) if values.ndim < grid_axes + kind else values


def added(first: torch.Tensor, second: torch.Tensor, grid_axes: int, size: int) -> torch.Tensor:
    """Return the sum of two coefficients of any kinds."""
    kind = max(first.ndim, second.ndim) - grid_axes
    return promoted(first, grid_axes, kind, size) + promoted(second, grid_axes, kind, size)


def over_grid(values: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor:
    """Return a view of a coefficient with an entry for every point."""
    return values.expand(grid + values.shape[len(grid) :])
