import itertools

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from petsc4py import PETSc
from support.block_pcs import view_of
from support.build import IS_COMPLEX, SINGLE, WIDE
from support.matrices import block_sparse, distributed, gathered, scattered

import petsctorch as pt
from petsctorch.codegen.backends import forced

BACKENDS = ["cpu", "torch"]


def block_ilu(mat, backend="cpu", **settings):
    pc = PETSc.PC().createPython(pt.BlockILU(**settings))
    pc.setOperators(mat)
    with forced(backend):
        pc.setUp()
    return pc


def petsc_ilu(mat):
    pc = PETSc.PC().create()
    pc.setType("bjacobi")
    pc.setOperators(mat)
    pc.setUp()
    return pc


def applied(pc, transpose=False):
    """Return this rank's part of the PC applied to a fixed random vector."""
    mat = pc.getOperators()[1]
    x, y = (
        scattered(np.random.default_rng(1).standard_normal(mat.size[0]), mat),
        mat.createVecLeft(),
    )
    (pc.applyTranspose if transpose else pc.apply)(x, y)
    return y.array_r.copy()


def assert_same(pc, other, rtol=1e-12):
    for transpose in (False, True):
        expected = applied(other, transpose)
        assert np.linalg.norm(applied(pc, transpose) - expected) <= rtol * np.linalg.norm(expected)


def star_matrix(side, size, coupling, seed=0):
    """Return a 5-point operator with random diagonal blocks that need pivoting."""
    line = np.eye(side, k=1) + 0.5 * np.eye(side, k=-1)
    graph = np.kron(line, np.eye(side)) + np.kron(np.eye(side), line)
    blocks = np.random.default_rng(seed).random((side * side, size, size))
    blocks += 9 * np.roll(np.eye(size), 1, axis=0)
    return scipy.sparse.block_diag(blocks).toarray() - np.kron(graph, coupling)


@pytest.mark.two_or_three
@pytest.mark.parametrize("backend", BACKENDS)
@given(
    blocks=st.integers(3, 14),
    size=st.integers(1, 6),
    kind=st.sampled_from(["aij", "baij"]),
    diagonal_couplings=st.booleans(),
    seed=st.integers(0, 99),
)
def test_it_equals_petscs_ilu_on_baij(backend, blocks, size, kind, diagonal_couplings, seed):
    dense = block_sparse(blocks, size, seed) + np.eye(blocks * size)
    if diagonal_couplings:
        keep = np.kron(np.eye(blocks), np.ones((size, size))) + np.tile(
            np.eye(size), (blocks, blocks)
        )
        dense *= keep > 0
    ours = block_ilu(distributed(dense, size, kind, empty_rank=seed % 3 == 0), backend)
    assert_same(ours, petsc_ilu(distributed(dense, size, "baij", empty_rank=seed % 3 == 0)))


@pytest.mark.two_or_three
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["aij", "baij"])
@pytest.mark.parametrize(
    ("coupling", "stored"),
    [
        (np.eye(3), "multiples of the identity"),
        (np.diag([1, 1, 0.5]), "diagonals"),
        (np.diag([1, 1, 0]), "diagonals"),
        (np.diag([0, 1, 1]), "diagonals"),
        (np.eye(3) + np.eye(3, k=2), "full blocks"),
    ],
)
def test_couplings_keep_no_zeros(shared_path, backend, kind, coupling, stored):
    dense = star_matrix(6, 3, coupling)
    pc = block_ilu(distributed(dense, 3, kind), backend)
    assert_same(pc, petsc_ilu(distributed(dense, 3, "baij")))
    assert f"couplings stored as {stored}" in view_of(pc, shared_path)


def own_block(dense, mat):
    own = slice(*mat.getOwnershipRange())
    return dense[own, own], np.random.default_rng(1).standard_normal(len(dense))[own]


@pytest.mark.parametrize("backend", BACKENDS)
def test_gauss_seidel_is_its_formula(backend):
    dense = block_sparse(12, 3)
    mat = distributed(dense, 3)
    own, x = own_block(dense, mat)
    side = np.sign(np.subtract.outer(*[np.arange(len(own)) // 3] * 2))
    product = (own * (side >= 0)) @ np.linalg.solve(own * (side == 0), own * (side <= 0))
    pc = block_ilu(mat, backend, method="gauss_seidel")
    np.testing.assert_allclose(product @ applied(pc), x, atol=1e-12)
    np.testing.assert_allclose(product.T @ applied(pc, transpose=True), x, atol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_colours_give_the_ilu_of_the_red_black_matrix(shared_path, comm, backend):
    grid_part = star_matrix(4, 2, np.diag([1, 2]))
    dense = np.kron(
        np.eye(comm.size * (comm.size + 1) // 2), grid_part
    )  # Whole grids on each rank.
    mat = distributed(dense, 2)
    own, x = own_block(dense, mat)
    points = np.arange(len(own)) // 2
    black = (points + points // 4) % 2 == 1
    same_point = np.equal.outer(points, points)
    lower, upper = own * np.outer(black, ~black), own * np.outer(~black, black)
    diagonal = (own - lower @ np.linalg.solve(own * same_point, upper)) * same_point
    pc = block_ilu(mat, backend, ordering="colours")
    product = (diagonal + lower) @ np.linalg.solve(diagonal, diagonal + upper)
    np.testing.assert_allclose(product @ applied(pc), x, atol=1e-12)
    assert "in 2 colours" in view_of(pc, shared_path)


@pytest.mark.two_or_three
@pytest.mark.parametrize("backend", BACKENDS)
@given(
    sizes=st.lists(st.integers(3, 5), min_size=1, max_size=3),
    periodic=st.booleans(),
    corners=st.booleans(),
    axes=st.integers(0, 2),
)
def test_a_stencil_matrix_is_read_as_its_aij_twin(backend, sizes, periodic, corners, axes):
    grid = pt.Grid(sizes, periodic=periodic)
    random = torch.Generator().manual_seed(grid.comm.rank)
    coefficients = {
        offset: torch.rand(*grid.shape, *(2,) * axes, generator=random, dtype=torch.float64)
        for offset in itertools.product((-1, 0, 1), repeat=grid.dim)
        if corners or sum(map(abs, offset)) == 1
    }
    centre = torch.rand(*grid.shape, 2, 2, generator=random, dtype=torch.float64)
    coefficients[(0,) * grid.dim] = centre + 20 * torch.eye(2)
    mat = pt.StencilMatrix(grid, coefficients, dof=2)
    assert_same(block_ilu(mat, backend), block_ilu(mat.to_aij()))
    assert_same(block_ilu(mat, backend, block_size=1), petsc_ilu(mat.to_aij()))


@pytest.mark.two_or_three
@pytest.mark.parametrize("size", [2, 5])
@given(
    sizes=st.lists(st.integers(3, 8), min_size=1, max_size=3),
    periodic=st.lists(st.booleans(), min_size=3, max_size=3),
    settings=st.sampled_from([{}, {"modified": 0.7}, {"method": "gauss_seidel"}]),
    seed=st.integers(0, 99),
)
def test_the_star_kernels_agree_with_the_general_ones(size, sizes, periodic, settings, seed):
    grid = pt.Grid(sizes, periodic=periodic[: len(sizes)])
    alike, random = np.random.default_rng(seed), np.random.default_rng([seed, grid.comm.rank])
    coefficients = {
        offset: random.random(
            [n if alike.random() < 0.6 else 1 for n in grid.shape] + [size] * alike.integers(2)
        )
        for offset in itertools.product((-1, 0, 1), repeat=grid.dim)
        if sum(map(abs, offset)) == 1 and alike.random() < 0.9
    }
    dominant = np.eye(size)[:: 1 if seed % 2 else -1]  # Reversed, it needs pivoting.
    coefficients[(0,) * grid.dim] = random.random((*grid.shape, size, size)) + 9 * dominant
    mat = pt.StencilMatrix(grid, coefficients, dof=size)
    pc = block_ilu(mat, **settings)
    assert_same(pc, block_ilu(mat.to_aij(), **settings))
    mat.shift(0.5)
    mat.assemble()
    assert_same(pc, block_ilu(mat.to_aij(), **settings))


@pytest.mark.skipif(IS_COMPLEX, reason="complex numbers take the plain torch path")
def test_a_star_stencil_takes_no_indices(capfd, comm):
    grid = pt.Grid((64, 64 * comm.size), periodic=True, proc_sizes=(1, comm.size))
    centre = np.broadcast_to([[5.0, 1], [0, 6]], (64, 64, 2, 2))
    mat = pt.StencilMatrix(grid, {(0, 0): centre, (1, 0): -1, (-1, 0): -1, (0, -1): -1}, dof=2)
    narrow = block_ilu(mat, precision="adaptive")
    assert narrow.getPythonContext().nbytes < 0.55 * centre.nbytes
    assert_same(narrow, block_ilu(mat.to_aij()), 1e-6)
    mat.coefficients[0, 0][1, 2, 0, 1] = np.nan if comm.rank == 0 else 1
    mat.assemble()
    assert block_ilu(mat).getFailedReason() == PETSc.PC.FailedReason.FACTOR_NUMERIC_ZEROPIVOT
    assert comm.rank or "block 66 (rows 132 to 133) on rank 0" in capfd.readouterr().err


@pytest.mark.parametrize("backend", BACKENDS)
def test_modified_ilu_keeps_the_row_sums_across_ranks(backend):
    dense = block_sparse(12, 2) + 5 * np.eye(24)
    coefficients = {(0, 0): 9.0, (1, 0): -1.0, (-1, 1): -2.0, (0, -1): -3.0}
    stencil = pt.StencilMatrix(pt.Grid((6, 6), periodic=(True, False)), coefficients, dof=2)
    for mat in (distributed(dense, 2), distributed(dense, 2, "baij"), stencil):
        x, b = mat.createVecs()
        x.array[:] = uniform = np.tile([1.0, -3.0], x.local_size // 2)
        mat.mult(x, b)
        block_ilu(mat, backend, modified=1).apply(b, x)
        np.testing.assert_allclose(x.array_r, uniform, rtol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["full", "single"])
def test_it_follows_values_that_change_kind(backend, precision):
    full = star_matrix(5, 3, np.eye(3) + 0.1)
    mat = distributed(full, 3, "baij")
    first = distributed(star_matrix(5, 3, np.eye(3)), 3, "baij")
    pc = block_ilu(first, backend, precision=precision)
    for change in (lambda: first.scale(2), lambda: mat.copy(first, True), lambda: first.shift(1)):
        change()
        assert_same(pc, petsc_ilu(first), 1e-12 if precision == "full" else 1e-6)


def test_a_block_size_of_its_own():
    dense = star_matrix(6, 4, np.eye(4))  # 1, 2 and 3 ranks all split it at multiples of 4.
    expected = petsc_ilu(distributed(dense, 4, "baij"))
    assert_same(block_ilu(distributed(dense, 2, "baij"), block_size=4), expected)
    for size, message in [(3, "no multiple of the BAIJ"), (10, "does not divide"), (514, "limit")]:
        with pytest.raises(PETSc.Error) as raised:
            block_ilu(distributed(dense, 2, "baij"), block_size=size)
        assert message in str(raised.value.__cause__)


@pytest.mark.two_or_three
@pytest.mark.parametrize("backend", BACKENDS)
def test_narrow_storage_is_smaller_and_spares_hard_blocks(shared_path, backend):
    dense = star_matrix(12, 3, np.eye(3) + 0.1)
    mat = distributed(dense, 3)
    full, narrow = (block_ilu(mat, backend, precision=name) for name in ("full", "adaptive"))
    assert_same(narrow, full, 1e-6)
    assert narrow.getPythonContext().nbytes < 0.7 * full.getPythonContext().nbytes

    dense[-60:-57], dense[:, -60:-57] = 0, 0
    dense[-60:-57, -60:-57] = 1 + 1e-9 * np.eye(3)
    dense[-1] *= 1e60
    mat = distributed(dense, 3)
    narrow = block_ilu(mat, backend, precision="adaptive")
    assert_same(narrow, block_ilu(mat, backend), 1e-6)
    assert all(f"in {name}" in view_of(narrow, shared_path) for name in (SINGLE, WIDE))


def test_adaptive_stays_wide_where_errors_grow_along_the_sweep(comm):
    # Every pivot is benign and the solution is 1, but an error doubles from row to row.
    chain = 0.3 * np.eye(30) + 0.7 * np.eye(30, k=-1)
    chain[0, 0] = 1
    mat = distributed(np.kron(np.eye(comm.size * (comm.size + 1) // 2), chain))
    x, y = mat.createVecs()
    x.set(1)
    block_ilu(mat, precision="adaptive").apply(x, y)
    np.testing.assert_allclose(y.array_r, 1, rtol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", ["ilu", "gauss_seidel"])
@pytest.mark.parametrize(
    ("place", "value"), [((-1, -1), 0), ((-1, -1), np.nan), ((-1, -4), np.inf)]
)
def test_a_bad_block_ends_the_solve_until_it_is_mended(capfd, comm, backend, method, place, value):
    good = np.eye(36)
    good[-1, -4] = 1
    bad = good.copy()
    bad[place] = value
    mat = distributed(good, 2, "baij")
    ksp = PETSc.KSP().create()
    ksp.setOperators(mat)
    ksp.pc.setType("python")
    ksp.pc.setPythonContext(pt.BlockILU(method=method))
    x, b = mat.createVecLeft(), scattered(good.sum(axis=1), mat)
    for dense, reason in ((bad, -11), (good, 2)):
        mat[34:36, 32:36] = dense[34:, 32:]
        mat.assemble()
        with forced(backend):
            ksp.solve(b, x)
        assert min(ksp.getConvergedReason(), 2) == reason
    np.testing.assert_allclose(gathered(x), 1)
    if comm.rank == 0:
        assert f"block 17 (rows 34 to 35) on rank {comm.size - 1}" in capfd.readouterr().err
