"""Stencils whose blocks are sparse, against the same matrices with their zeros stored."""

import itertools

import numpy as np
import pytest
import torch
from petsc4py import PETSc
from support.stencils import owned_stencil, random_stencil, random_values, star

import petsctorch as pt
from petsctorch.codegen.backends import forced
from petsctorch.solvers.mat.stencil.product import Stencil, stencil_of

SCALAR = PETSc.ScalarType


def twins(grid, dof, offsets):
    """Return a matrix with half of its entries, and its dense twin."""
    random, sizes = np.random.default_rng(dof), grid.sizes[::-1]
    whole, blocks = {}, {offset: np.zeros((*sizes, dof, dof), SCALAR) for offset in offsets}
    for offset, row, column in itertools.product(offsets, range(dof), range(dof)):
        is_diagonal = row == column and not any(offset)
        if random.random() < 0.5 or is_diagonal:
            shape = [
                n if varies else 1
                for n, varies in zip(sizes[::-1], random.random(3) < 0.7, strict=False)
            ]
            values = random_values(random, shape[::-1], SCALAR) + 30 * is_diagonal
            whole[offset, row, column] = blocks[offset][..., row, column] = values
    owned = owned_stencil(whole, grid)
    pattern = {key: values.shape for key, values in owned.items()}
    stencil = Stencil.from_pattern(grid._layout, dof, pattern, torch.device("cpu"))
    for key, entry in stencil.entries().items():
        entry.copy_(torch.from_numpy(owned[key]))
    sparse = stencil.become_context_of(PETSc.Mat(), grid.comm)
    return sparse, pt.StencilMatrix(grid, owned_stencil(blocks, grid), dof=dof)


def assert_same(action, sparse, dense):
    x, found, expected = (dense.createVecRight() for _ in range(3))
    x.setRandom()
    found.set(np.nan)
    getattr(sparse, action)(x, found)
    getattr(dense, action)(x, expected)
    np.testing.assert_allclose(found.array, expected.array, rtol=1e-11, atol=1e-12)


@pytest.mark.two_or_three
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("sizes", "periodic", "dof"),
    [((37, 4, 3), (False, True, False), 3), ((13_000, 2), True, 2), ((3,), True, 11)],
)
def test_it_acts_as_its_dense_twin(sizes, periodic, dof, backend):
    grid = pt.Grid(sizes, periodic=periodic)
    with forced(backend):
        sparse, dense = twins(grid, dof, [*star(grid.dim), (-2, 1, 0)[: grid.dim]])
        copy = sparse.duplicate(copy=True)
        for mat in (copy, dense):
            mat.scale(0.5)
            mat.shift(3.0)
        aij = stencil_of(copy).to_aij(copy, None)
        for action in ("mult", "multTranspose"):
            assert_same(action, copy, dense)
        assert_same("mult", aij, dense)
    np.testing.assert_allclose(copy.getDiagonal().array, dense.getDiagonal().array)
    assert aij.getValuesCSR()[2].all()
    assert stencil_of(sparse).nbytes < 0.6 * dense.nbytes


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BlockJacobi", {}),
        ("LowRank", {}),
        ("Line", {}),
        ("BlockILU", {}),
        ("BlockILU", {"overlap": 1}),
    ],
)
def test_preconditioners_take_it(name, settings):
    def preconditioner(mat):
        pc = PETSc.PC().createPython(getattr(pt, name)(**settings))
        pc.setOperators(mat)
        return pc

    mats = twins(pt.Grid((130, 101), periodic=(True, False)), 3, star(2))
    pcs = list(map(preconditioner, mats))
    x, found, expected = (mats[0].createVecRight() for _ in range(3))
    x.setRandom()
    for _ in range(2):
        pcs[0].apply(x, found)
        pcs[1].apply(x, expected)
        np.testing.assert_allclose(found.array, expected.array, rtol=1e-9, atol=1e-12)
        for mat in mats:
            mat.shift(5.0)


def test_entries_are_views_of_every_kind_of_coefficient():
    grid, offsets = pt.Grid((7, 6)), star(2)
    given = owned_stencil(random_stencil(np.random.default_rng(0), offsets, grid.sizes, 2), grid)
    mat = pt.StencilMatrix(grid, given, dof=2)
    entries = stencil_of(mat).entries()
    mat.scale(2.0)
    pattern = dict.fromkeys(entries, grid.shape)
    other = Stencil.from_pattern(grid._layout, 2, pattern, torch.device("cpu"))
    assert other.dense() is other
    for key, entry in other.entries().items():
        entry.copy_(entries[key])
    assert_same("mult", other.become_context_of(PETSc.Mat(), grid.comm), mat)
