"""Diffusion problems on whole grids, as coefficients by offset, and their solves by Multigrid."""

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

import petsctorch as pt
from support.matrices import gathered, scattered, uneven_counts
from support.stencils import natural_rows, owned_stencil


def step(dim, axis, length=1):
    return tuple(length * (other == axis) for other in range(dim))


def diffusion(permeability, *, weights=1.0, periodic=False, held=True):
    """Return -∇·(K ∇p) on cells, with p = 0 on the faces across the `held` axes."""
    dim = permeability.ndim
    terms = {(0,) * dim: 0}
    for axis, (weight, is_ring, is_held) in enumerate(
        np.broadcast(weights, periodic, [held] * dim if np.ndim(held) == 0 else held)
    ):
        k = np.moveaxis(permeability, dim - 1 - axis, 0) * weight
        for side, edge in ((-1, 0), (1, -1)):
            other = np.roll(k, -side, 0)
            face = 2 * k * other / (k + other)
            if not is_ring:
                face[edge] = 2 * k[edge] * is_held
            terms[step(dim, axis, side)] = -np.moveaxis(face, 0, dim - 1 - axis)
            terms[(0,) * dim] += np.moveaxis(face, 0, dim - 1 - axis)
    return terms


def with_advection(terms, velocity):
    """Add first-order upwind advection, with a component for each axis."""
    dim, terms = len(velocity), dict(terms)
    for axis, speed in enumerate(velocity):
        for side in (-1, 1):
            inflow = np.maximum(-side * speed, 0)
            terms[step(dim, axis, side)] = terms[step(dim, axis, side)] - inflow
            terms[(0,) * dim] = terms[(0,) * dim] + inflow
    return terms


def matrix_of(terms, grid, dof=1):
    return pt.StencilMatrix(grid, owned_stencil(terms, grid), dof=dof)


def unevenly(sizes, axis, periodic=False, comm=MPI.COMM_WORLD):
    splits = [[size] for size in sizes]
    spare = uneven_counts(sizes[axis] - comm.size, comm.size)
    splits[axis] = [int(count) + 1 for count in spare]
    return pt.Grid(sizes, periodic=periodic, ownership_ranges=splits, comm=comm)


def applied(pc, grid, values, transpose=False):
    """Return the preconditioner times a whole vector in natural order."""
    matrix = pc.getOperators()[1]
    order = natural_rows(grid, matrix.getBlockSize())
    x, y = scattered(values[order], matrix), matrix.createVecLeft()
    (pc.applyTranspose if transpose else pc.apply)(x, y)
    result = np.empty_like(values)
    result[order] = gathered(y)
    return result


def multigrid(matrix, method="cg", **settings):
    ksp = PETSc.KSP().create(matrix.comm)
    ksp.setType(method)
    ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
    ksp.setTolerances(rtol=1e-8, max_it=80)
    ksp.setOperators(matrix)
    ksp.pc.setType("python")
    ksp.pc.setPythonContext(pt.Multigrid(**settings))
    return ksp


def iterations(ksp):
    """Solve for a random solution, check the true residual, and return the iterations."""
    matrix = ksp.getOperators()[0]
    x, b = matrix.createVecs()
    start, stop = x.getOwnershipRange()
    x.array[:] = np.random.default_rng(1).random(x.size)[start:stop]
    matrix.mult(x, b)
    ksp.solve(b, x)
    assert ksp.is_converged, ksp.reason
    assert (matrix @ x - b).norm() <= 2e-8 * b.norm()
    return ksp.its
