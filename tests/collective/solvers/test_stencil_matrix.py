import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from petsc4py import PETSc
from support.grids import grid_arguments
from support.matrices import gathered, scattered
from support.stencils import (
    box,
    dense_on_grid,
    owned_stencil,
    random_stencil,
    random_values,
    star,
)

import petsctorch as pt
from petsctorch.codegen.backends import forced
from petsctorch.solvers.mat.stencil.product import stencil_of

RANKS = PETSc.COMM_WORLD.size
SCALAR = PETSc.ScalarType


def random_matrix(grid, dof=2, seed=0, offsets=None):
    random = np.random.default_rng(seed)
    whole = random_stencil(random, offsets or star(grid.dim), grid.sizes, dof, SCALAR)
    mat = pt.StencilMatrix(grid, owned_stencil(whole, grid), dof=dof)
    return mat, dense_on_grid(whole, grid, dof)


def assert_acts_as(mat, dense):
    values = random_values(np.random.default_rng(1), len(dense), SCALAR)
    x, y = scattered(values, mat), mat.createVecLeft()
    y.set(np.nan)
    mat.mult(x, y)
    np.testing.assert_allclose(gathered(y), dense @ values, atol=1e-11)
    y.set(np.nan)
    mat.multTranspose(x, y)
    np.testing.assert_allclose(gathered(y), dense.T @ values, atol=1e-11)
    np.testing.assert_allclose(gathered(mat.getDiagonal()), dense.diagonal(), atol=1e-12)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@given(arguments=grid_arguments(RANKS), dof=st.integers(1, 3), seed=st.integers(0, 999))
def test_any_stencil_equals_its_dense_matrix(backend, arguments, dof, seed):
    grid = pt.Grid(**arguments)
    wide = box(grid.dim, 3)  # reaches past thin neighbours, and round short periodic axes
    chosen = np.random.default_rng(seed).choice(len(wide), 3, replace=False)
    with forced(backend):
        mat, dense = random_matrix(grid, dof, seed, star(grid.dim) + [wide[i] for i in chosen])
    assert_acts_as(mat, dense)
    assert_acts_as(mat.to_aij(), dense)
    first = mat.getOwnershipRange()[0]
    for at, block in enumerate(stencil_of(mat).diagonal_blocks()):
        rows = slice(first + at * dof, first + (at + 1) * dof)
        np.testing.assert_allclose(block, dense[rows, rows], atol=1e-12)


@pytest.mark.two_or_three
@pytest.mark.parametrize(("sizes", "dof"), [((1500, 9), 2), ((23, 9), 5), ((14, 4, 3), 9)])
def test_rows_long_enough_for_the_fused_sweep_agree_with_aij(sizes, dof):
    grid = pt.Grid(sizes, periodic=(True, False, True)[: len(sizes)])
    whole = random_stencil(np.random.default_rng(0), box(grid.dim), sizes, dof, SCALAR)
    mat = pt.StencilMatrix(grid, owned_stencil(whole, grid), dof=dof)
    x, y, expected = (mat.createVecRight() for _ in range(3))
    x.setRandom()
    for _ in range(2):
        aij = mat.to_aij()
        for name in ("mult", "multTranspose"):
            getattr(mat, name)(x, y)
            getattr(aij, name)(x, expected)
            assert (y - expected).norm() < 1e-14 * expected.norm()
        mat.scale(2)


def test_a_point_may_have_more_unknowns_than_a_thread_s_stack_holds():
    mat = pt.StencilMatrix(pt.Grid((6,), periodic=True), {0: 3, 1: -1}, dof=50_000)
    x = mat.createVecRight()
    x.set(1)
    np.testing.assert_array_equal((mat @ x).array, 2)


def test_block_ilu_keeps_a_coupling_that_comes_round_to_its_own_rank():
    grid = pt.Grid((2 * RANKS, 3), periodic=True, proc_sizes=(RANKS, 1))
    mat = pt.StencilMatrix(grid, {(0, 0): 4, (2 * RANKS - 1, 0): -1, (2 * RANKS - 1, 1): -2})
    x, ours, expected = (mat.createVecRight() for _ in range(3))
    x.setRandom()
    for operator, y in ((mat, ours), (mat.to_aij(), expected)):
        pc = PETSc.PC().createPython(pt.BlockILU())
        pc.setOperators(operator)
        pc.apply(x, y)
    assert (ours - expected).norm() < 1e-14 * expected.norm()


def test_rows_are_those_of_the_dmda():
    grid = pt.Grid((7, 6), periodic=True)
    da = grid.field(dof=1, ghost=1).dmda()
    expected = da.createMat()
    (x0, x1), (y0, y1) = da.getRanges()
    for j, i in np.ndindex(y1 - y0, x1 - x0):
        row, column = PETSc.Mat.Stencil(), PETSc.Mat.Stencil()
        row.index, column.index = (x0 + i, y0 + j), (x0 + i + 1, y0 + j - 1)
        expected.setValueStencil(row, column, 3.0)
    expected.assemble()
    assert (pt.StencilMatrix(grid, {(1, -1): 3}).to_aij() - expected).norm() == 0


def test_shift_scale_zero_and_copy():
    mat, dense = random_matrix(pt.Grid((5, 6), periodic=(True, False)))
    twin, blank = mat.copy(), mat.duplicate()
    mat.scale(-2)
    mat.shift(3)
    assert_acts_as(mat, 3 * np.eye(len(dense)) - 2 * dense)
    assert_acts_as(twin, dense)
    assert_acts_as(blank, 0 * dense)
    twin.copy(blank)
    assert_acts_as(blank, dense)
    twin.zeroEntries()
    assert_acts_as(twin, 0 * dense)


def test_one_tensor_at_two_offsets_is_scaled_once_and_left_alone():
    grid = pt.Grid((9,))
    weights = torch.ones(grid.shape)
    mat = pt.StencilMatrix(grid, {-1: weights, 1: weights})
    mat.scale(2)
    mat.shift(5)
    assert_acts_as(mat, 5 * np.eye(9) + 2 * np.eye(9, k=1) + 2 * np.eye(9, k=-1))
    assert (weights == 1).all()


def test_coefficients_beyond_an_edge_are_never_read():
    grid = pt.Grid((6,))
    upper = np.array([1, 1, 1, 1, 1, np.nan])
    assert_acts_as(pt.StencilMatrix(grid, {1: upper[grid.slices]}), np.eye(6, k=1))


def test_rewritten_coefficients_reach_the_product_and_the_refreshed_aij():
    mat, dense = random_matrix(pt.Grid((4, 3, 5), periodic=True))
    aij = mat.to_aij()
    for coefficient in mat.coefficients.values():
        coefficient.mul_(3)
    mat.assemble()
    assert mat.to_aij(out=aij) is aij
    assert aij.getBlockSize() == 2
    for same in (mat, aij, mat.convert("baij")):
        assert_acts_as(same, 3 * dense)
    other, _ = random_matrix(pt.Grid((4, 3, 5), periodic=True), offsets=[(1, 1, 1)])
    with pytest.raises(ValueError, match="out must come from to_aij"):
        other.to_aij(out=aij)


@pytest.mark.parametrize("pc_type", ["jacobi", "bjacobi", "fieldsplit", "asm"])
def test_stock_preconditioners_follow_a_changed_matrix(pc_type):
    mat, _ = random_matrix(pt.Grid((6, 5), periodic=(False, True)))
    ksp, reference = PETSc.KSP().create(), PETSc.KSP().create()
    x, y, expected = (mat.createVecRight() for _ in range(3))
    x.setRandom()
    ksp.setOperators(mat)
    for _ in range(2):
        reference.setOperators(aij := mat.to_aij())
        for solver, out in ((ksp, y), (reference, expected)):
            solver.setType("preonly")
            solver.getPC().setType(pc_type)
            solver.solve(x, out)
        assert (y - expected).norm() < 1e-13 * expected.norm()
        reference.destroy().create()
        aij.destroy()
        mat.shift(10)


@given(arguments=grid_arguments(RANKS), seed=st.integers(0, 999))
def test_gradients_predict_the_change_of_a_bilinear_form(arguments, seed):
    grid = pt.Grid(**arguments)
    mat, _ = random_matrix(grid, 2, seed, box(grid.dim)[::2])
    left, right = mat.createVecs()
    left.setRandom()
    right.setRandom()
    right.shift(-0.3)
    before = (mat @ right).tDot(left)
    predicted = 0
    for offset, gradient in mat.coefficient_gradients(left, right).items():
        change = torch.randn_like(gradient)
        mat.coefficients[offset].add_(change)
        predicted += (gradient * change).sum().item()
    assert (mat @ right).tDot(left) - before == pytest.approx(grid.comm.allreduce(predicted))


def test_a_dropped_matrix_frees_its_coefficients():
    mat, _ = random_matrix(pt.Grid((6, 6)))
    assert mat.nbytes == sum(tensor.nbytes for tensor in mat.coefficients.values())
    mat.getDiagonalBlock()
    watch = weakref.ref(stencil_of(mat))
    mat.destroy()
    gc.collect()
    assert watch() is None
    with pytest.raises(ValueError, match="destroyed"):
        mat.to_aij()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({(0, 0): np.ones(2)}, ValueError, r"offset \(0, 0\) has shape \(2,\)"),
        ({(0, 0): np.ones((1, 1, 3))}, ValueError, r"\(2,\) or \(2, 2\)"),
        ({(0,): 1}, ValueError, "2 integers"),
        ({(0.5, 0): 1}, ValueError, "2 integers"),
        ({(0, 0): "one"}, TypeError, "must be a number"),
        ([1, 2], TypeError, "must map offsets"),
    ],
)
def test_bad_input_on_one_rank_fails_on_all(comm, bad, error, message):
    with pytest.raises(error, match=message):
        pt.StencilMatrix(pt.Grid((6, 6)), bad if comm.rank == RANKS - 1 else {(0, 0): 1}, dof=2)


def test_ranks_must_agree_on_the_offsets(comm):
    def build():
        return pt.StencilMatrix(pt.Grid((6,)), {comm.rank + 1: 1})

    if RANKS == 1:
        assert set(build().coefficients) == {(0,), (1,)}
    else:
        with pytest.raises(ValueError, match="StencilMatrix is collective"):
            build()
