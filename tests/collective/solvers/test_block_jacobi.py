import numpy as np
import pytest
import scipy.linalg
import torch
from petsc4py import PETSc
from support.block_pcs import applied, set_up, view_of
from support.build import IS_COMPLEX, WIDE
from support.matrices import block_sparse, distributed

import petsctorch as pt
from petsctorch.codegen.backends import forced


def block_part(dense, sizes):
    return dense * scipy.linalg.block_diag(*(np.ones((size, size)) for size in sizes))


def assert_solves_with(pc, dense, sizes):
    x = np.random.default_rng(1).standard_normal(len(dense))
    blocks = block_part(dense, sizes)
    np.testing.assert_allclose(applied(pc, x), np.linalg.solve(blocks, x), atol=1e-13)
    np.testing.assert_allclose(applied(pc, x, True), np.linalg.solve(blocks.T, x), atol=1e-13)


def split_locally(comm, mat, pattern):
    """Return this rank's block sizes, which follow `pattern`, and those of all ranks."""
    rows = mat.getLocalSize()[0]
    sizes = np.diff(np.unique(np.cumsum([0, *pattern * rows]).clip(max=rows))).tolist()
    return sizes, comm.allreduce(sizes)


@pytest.mark.parametrize("kind", ["aij", "baij"])
@pytest.mark.parametrize("size", [1, 3, 12])
def test_equals_pbjacobi(kind, size):
    mat = distributed(block_sparse(29, size) + np.eye(29 * size), size, kind)
    x = np.random.default_rng(0).standard_normal(29 * size)
    expected = applied(set_up(mat, "pbjacobi"), x)
    np.testing.assert_allclose(applied(set_up(mat), x), expected, atol=1e-14)


@pytest.mark.parametrize("factor", ["inverse", "lu"])
def test_pivots_where_the_diagonal_is_not_even_stored(factor):
    dense = np.kron(np.diag(np.arange(1.0, 8)), [[0, 0, 2], [3, 0, 0], [0, 5, 0]])
    dense += np.eye(21, k=4)
    assert_solves_with(set_up(distributed(dense, 3), factor=factor), dense, [3] * 7)


@pytest.mark.parametrize("kind", ["aij", "baij"])
def test_many_blocks_take_the_unrolled_kernels(comm, kind):
    da = PETSc.DMDA().create((36 * comm.size + 1, 35), dof=2, stencil_width=1)
    da.setMatType(kind)
    mat, random = da.createMat(), np.random.default_rng(comm.rank)
    for cell in range(*(row // 2 for row in mat.getOwnershipRange())):
        mat.setValuesBlocked(cell, cell, random.random(4) + np.array([0, 3, 3, 0]))
    mat.assemble()
    x = np.sin(np.arange(mat.size[0]))
    expected = applied(set_up(mat, "pbjacobi"), x)
    np.testing.assert_allclose(applied(set_up(mat), x), expected, atol=1e-14)


def test_cholesky_takes_half_the_storage_and_needs_positive_definite_blocks():
    dense = block_sparse(48, 6)
    dense += dense.T
    mat = distributed(dense, 6)
    inverses, cholesky = set_up(mat), set_up(mat, factor="cholesky")
    assert_solves_with(cholesky, dense, [6] * 48)
    assert cholesky.getPythonContext().nbytes == inverses.getPythonContext().nbytes * 21 / 36
    mat.scale(-1)
    cholesky.setUp()
    assert cholesky.getFailedReason() == PETSc.PC.FailedReason.FACTOR_NUMERIC_ZEROPIVOT


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("kind", ["aij", "baij"])
def test_variable_sizes_from_the_matrix_may_cut_across_its_blocks(comm, kind, backend):
    dense = block_sparse(30, 3)
    mat = distributed(dense, 3, kind, empty_rank=True)
    with forced(backend):
        pc = set_up(mat)
        for pattern in ([2, 5, 1, 2, 11], [5, 2, 2, 1, 11]):
            own, everywhere = split_locally(comm, mat, pattern)
            mat.setVariableBlockSizes(own)
            mat.assemble()
            pc.setUp()
            assert_solves_with(pc, dense, everywhere)


@pytest.mark.parametrize("kind", ["aij", "baij"])
@pytest.mark.parametrize("size", [2, 3])
def test_the_block_size_option_overrides_the_matrix(kind, size):
    dense = block_sparse(9, 6)
    pc = set_up(distributed(dense, 6, kind), block_size=size)
    assert_solves_with(pc, dense, [size] * (54 // size))


def test_bad_block_sizes_are_refused_on_every_rank():
    mat = distributed(block_sparse(6, 5), 5)
    for size, message in {7: "7 does not divide", "big": "integer, matrix or detect"}.items():
        with pytest.raises((PETSc.Error, ValueError)) as caught:
            set_up(mat, block_size=size)
        assert message in f"{caught.value} {caught.value.__cause__}"


def test_detects_nodes_of_different_sizes(comm, shared_path):
    sizes = [3, 2, 4, 1] * 6
    node = np.repeat(np.arange(len(sizes)), sizes)
    dense = (abs(node - node[:, None]) <= 1) * np.random.default_rng(0).uniform(1, 2, (60, 60))
    dense += 30 * np.eye(60)
    mat = distributed(dense, 10)
    pc = set_up(mat, block_size="detect")
    assert_solves_with(pc, dense, sizes)
    assert "24 blocks of sizes 1 to 4" in view_of(pc, shared_path)
    assert "sizes 1 to 2" in view_of(set_up(mat, max_block_size=2), shared_path)


def test_detects_cells_whose_species_diffuse_apart():
    rates = np.random.default_rng(0).uniform(1, 2, (12, 4, 4)) + 9 * np.eye(4)
    dense = scipy.linalg.block_diag(*rates) - np.eye(48, k=4) - np.eye(48, k=-4)
    assert_solves_with(set_up(distributed(dense, 4), block_size="detect"), dense, [4] * 12)


@pytest.mark.parametrize("kind", ["aij", "baij"])
def test_a_failure_names_the_block_by_its_global_rows(comm, kind, capfd):
    dense = block_sparse(12, 3)
    dense[33:, 33:] = 0
    set_up(distributed(dense, 3, kind))
    message = comm.bcast(capfd.readouterr().err)
    assert f"block 11 (rows 33 to 35) on rank {comm.size - 1} is singular" in message


def test_adaptive_shrinks_and_stays_accurate_on_hard_blocks(shared_path):
    random = np.random.default_rng(0)
    blocks = random.standard_normal((144, 5, 5)) + 8 * np.eye(5)
    blocks[50, 0] = blocks[50, 1] + 1e-9 * blocks[50, 0]
    blocks[100] *= 1e60
    dense = scipy.linalg.block_diag(*blocks)
    mat = distributed(dense, 5, "baij")
    full, adaptive = set_up(mat), set_up(mat, precision="adaptive")
    x = random.standard_normal(720)
    errors = (applied(adaptive, dense @ x) - x).reshape(-1, 5)
    assert np.abs(errors).max() < 1e-2
    # Complex numbers have no 16-bit format.
    narrowest, share = ("complex64", 0.6) if IS_COMPLEX else ("16-bit", 0.5)
    view = view_of(adaptive, shared_path)
    assert f"128 in {narrowest}" in view
    assert f"16 in {WIDE}" in view
    assert adaptive.getPythonContext().nbytes < share * full.getPythonContext().nbytes


@pytest.mark.parametrize("size", ["matrix", 1])
def test_reads_a_stencil_matrix(size):
    grid = pt.Grid((5, 6), periodic=True)
    centre = torch.rand(*grid.shape, 3, 3, dtype=torch.float64) + 4 * torch.eye(3)
    mat = pt.StencilMatrix(grid, {(0, 0): centre, (1, 0): -1.0, (0, -1): -0.5}, dof=3)
    pc, x = set_up(mat, block_size=size), np.arange(90.0)
    for _ in range(2):
        stock = set_up(mat.to_aij(), "jacobi" if size == 1 else "pbjacobi")
        np.testing.assert_allclose(applied(pc, x), applied(stock, x), atol=1e-13)
        mat.shift(2.0)
        pc.setUp()
