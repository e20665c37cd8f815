import numpy as np
import pytest
import scipy.linalg
import torch
from petsc4py import PETSc
from support.block_pcs import applied, set_up, view_of
from support.build import SINGLE
from support.matrices import distributed, gathered, scattered, uneven_counts

import petsctorch as pt
from petsctorch.bridge.scalars import SCALAR

COUNT, SIZE = 6, 24
RANDOM = np.random.default_rng(0)
U, V = RANDOM.standard_normal((2, COUNT, SIZE, 3))
S = RANDOM.uniform(1, 5, (COUNT, 3))
D = RANDOM.uniform(1, 2, (COUNT, SIZE))
X = RANDOM.standard_normal(COUNT * SIZE)
BLOCKS = (U * S[:, None]) @ V.transpose(0, 2, 1) + D[..., None] * np.eye(SIZE)
DENSE = scipy.linalg.block_diag(*BLOCKS)


def own(comm, array):
    edges = np.cumsum([0, *uneven_counts(COUNT, comm.size, empty_rank=True)])
    return torch.from_numpy(array[edges[comm.rank] : edges[comm.rank + 1]].astype(PETSc.ScalarType))


def operator_of_kind(comm, kind):
    if kind == "blocks":
        return pt.kernels.BlockDiagonal(own(comm, BLOCKS))
    u, s, v, diagonal = (own(comm, array) for array in (U, S, V, D))
    return pt.kernels.LowRankBlockDiagonal(u, s, v, diagonal=diagonal)


def assert_inverts(pc, dense, atol=1e-8):
    np.testing.assert_allclose(applied(pc, dense @ X), X, atol=atol)
    np.testing.assert_allclose(applied(pc, dense.T @ X, transpose=True), X, atol=atol)


@pytest.mark.parametrize("options", [{}, {"rank": 3}, {"tolerance": 1e-6}])
@pytest.mark.parametrize("kind", ["aij", "baij"])
def test_is_exact_on_a_diagonal_plus_low_rank(kind, options, shared_path):
    coupled = DENSE + np.eye(len(DENSE), k=SIZE)
    pc = set_up(distributed(coupled, SIZE, kind), name="LowRank", **options)
    assert_inverts(pc, DENSE)
    assert "ranks 3 to 3" in view_of(pc, shared_path)
    dense_bytes = pc.getOperators()[0].getLocalSize()[0] * SIZE * PETSc.ScalarType().itemsize
    assert pc.getPythonContext().nbytes <= 0.4 * dense_bytes


def test_cg_needs_fewer_iterations_as_the_tolerance_falls():
    points = np.linspace(0, 1, 30)
    kernel = 100 * np.exp(-((points - points[:, None]) ** 2) / 0.1) + np.diag(1 + points)
    mat = distributed(np.kron(np.diag(np.arange(1.0, 7)), kernel) - 0.01 * np.eye(180), 30)
    iterations = []
    for tolerance in (30, 1, 1e-3):
        ksp = PETSc.KSP().create()
        ksp.setPC(set_up(mat, name="LowRank", tolerance=tolerance))
        ksp.setType("cg")
        ksp.setTolerances(rtol=1e-10)
        ksp.solve(scattered(np.sin(np.arange(180.0)), mat), mat.createVecRight())
        assert ksp.is_converged
        iterations.append(ksp.its)
    assert iterations[0] > iterations[1] > iterations[2]
    assert iterations[2] <= 4


@pytest.mark.two_or_three
@pytest.mark.parametrize("kind", ["blocks", "low rank"])
def test_operators_act_as_mats(comm, kind):
    mat = pt.as_mat(operator_of_kind(comm, kind))
    assert (mat.getSize(), mat.getBlockSize()) == (DENSE.shape, SIZE)
    x, y = scattered(X, mat), mat.createVecLeft()
    for method, expected in {
        mat.mult: DENSE @ X,
        mat.multTranspose: DENSE.T @ X,
        mat.solve: np.linalg.solve(DENSE, X),
        mat.solveTranspose: np.linalg.solve(DENSE.T, X),
        lambda _, y: mat.getDiagonal(y): DENSE.diagonal(),
    }.items():
        method(x, y)
        np.testing.assert_allclose(gathered(y), expected, atol=1e-9)
        assert y.norm() == pytest.approx(np.linalg.norm(expected))


def test_block_jacobi_follows_a_block_diagonal_mat(comm):
    operator = operator_of_kind(comm, "blocks")
    mat = pt.as_mat(operator)
    pc = set_up(mat)
    assert_inverts(pc, DENSE)
    operator.update(own(comm, 2 * BLOCKS))
    mat.assemble()
    assert_inverts(pc, 2 * DENSE)


def test_supplied_factors_are_shared_or_narrowed(comm, shared_path):
    operator = operator_of_kind(comm, "low rank")
    mat = pt.as_mat(operator)
    shared, narrow = set_up(mat, name="LowRank"), set_up(mat, name="LowRank", precision="single")
    assert_inverts(shared, DENSE)
    assert_inverts(narrow, DENSE, atol=1e-3)
    assert shared.getPythonContext().nbytes == 0
    assert f"6 in {SINGLE}" in view_of(narrow, shared_path)
    operator.update(own(comm, U), own(comm, 2 * S), own(comm, V), diagonal=own(comm, 2 * D))
    mat.assemble()
    assert_inverts(shared, 2 * DENSE)
    assert_inverts(narrow, 2 * DENSE, atol=1e-3)


def test_a_wrong_dtype_on_one_rank_is_refused_on_all(comm):
    blocks = torch.eye(2, dtype=SCALAR if comm.rank else torch.float32)
    with pytest.raises(TypeError, match="float32"):
        pt.as_mat(pt.kernels.BlockDiagonal(blocks, factor=None))
