"""Random stencils, and the dense matrices they stand for, built point by point."""

import itertools
import math

import numpy as np


def random_values(random, shape, dtype=np.float64):
    values = random.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return np.asarray(values, dtype)


def as_blocks(coefficient, shape, dof):
    """Return a coefficient of any kind as a full block for every point of `shape`."""
    values = np.asarray(coefficient)
    values = values.reshape((1,) * len(shape)) if values.ndim == 0 else values
    kind = values.ndim - len(shape)
    if kind < 2:
        values = values.reshape(*values.shape[: len(shape)], -1, 1) * np.eye(dof)
    return np.broadcast_to(values, (*shape, dof, dof))


def dense_stencil(coefficients, sizes, periodic, dof):
    """Return the matrix in natural order, x fastest. Offsets and sizes are (x, y, z)."""
    shape = tuple(sizes[::-1])
    points = math.prod(shape)
    dense = np.zeros((points, dof, points, dof), np.result_type(*coefficients.values(), 0.0))
    for offset, coefficient in coefficients.items():
        blocks = as_blocks(coefficient, shape, dof)
        for row, point in enumerate(np.ndindex(shape)):
            neighbour = np.add(point[::-1], offset)
            if all(on or 0 <= at < n for at, n, on in zip(neighbour, sizes, periodic, strict=True)):
                column = np.ravel_multi_index(neighbour[::-1], shape, mode="wrap")
                dense[row, :, column] += blocks[point]
    return dense.reshape(points * dof, points * dof)


def star(dim):
    return [offset for offset in box(dim) if np.abs(offset).sum() <= 1]


def box(dim, width=1):
    return list(itertools.product(range(-width, width + 1), repeat=dim))


def random_stencil(random, offsets, sizes, dof, dtype=np.float64, kinds=(0, 1, 2)):
    """Return coefficients of random kinds, constant along random axes, with a dominant centre."""
    coefficients = {}
    for offset in offsets:
        leading = [n if random.random() < 0.6 else 1 for n in sizes[::-1]]
        if random.random() < 0.25:
            leading = [1] * len(sizes)
        shape = (*leading, *(dof,) * random.choice(kinds))
        coefficients[offset] = random_values(random, shape, dtype)
    centre = (0,) * len(sizes)
    if centre in coefficients:
        full = coefficients[centre].ndim == len(sizes) + 2
        coefficients[centre] += 4 * dof * len(offsets) * (np.eye(dof) if full else 1)
    return coefficients


def owned_part(coefficient, grid):
    spans = zip(grid.slices, np.shape(coefficient), strict=False)
    return np.asarray(coefficient)[tuple(span if n > 1 else slice(None) for span, n in spans)]


def owned_stencil(coefficients, grid):
    return {offset: owned_part(values, grid) for offset, values in coefficients.items()}


def natural_rows(grid, dof):
    """Return, for each row in PETSc's order, its number in natural order. Collective."""
    numbers = np.arange(math.prod(grid.sizes) * dof).reshape(*grid.sizes[::-1], dof)
    return np.concatenate(grid.comm.allgather(numbers[grid.slices].ravel()))


def dense_on_grid(coefficients, grid, dof):
    """Return the matrix in PETSc's order. Collective."""
    order = natural_rows(grid, dof)
    return dense_stencil(coefficients, grid.sizes, grid.periodic, dof)[np.ix_(order, order)]
