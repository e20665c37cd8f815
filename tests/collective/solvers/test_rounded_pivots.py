"""A pivot that is zero but for rounding fails every preconditioner, however it is scaled."""

from itertools import permutations

import numpy as np
import pytest
from petsc4py import PETSc
from support.build import IS_COMPLEX
from support.matrices import distributed
from support.stencils import owned_stencil

import petsctorch as pt
from petsctorch.codegen.backends import forced


def fails(mat, context, backend="cpu"):
    pc = PETSc.PC().createPython(context)
    pc.setOperators(mat)
    with forced(backend):
        pc.setUp()
    return bool(pc.getFailedReason())


def diffusion(grid, dof, shift, decades=0, axes=(0, 1)):
    """Return random diffusion with no loss but `shift`, with scaled rows and species."""
    random, shape = np.random.default_rng(0), (*grid.sizes[::-1], dof)
    rows = 10 ** (decades * (random.random(shape) - 0.5))
    rows *= 10.0 ** (decades * np.arange(dof))
    whole = {(0, 0): shift * rows}
    for axis in axes:
        faces, step = 10 ** random.uniform(-1, 1, shape), np.eye(2, dtype=int)[axis]
        if not grid.periodic[axis]:
            faces.swapaxes(0, 1 - axis)[-1] = 0
        for offset, coupling in ((step, faces), (-step, np.roll(faces, 1, 1 - axis))):
            whole[tuple(offset)] = -rows * coupling
            whole[0, 0] += rows * coupling
    return pt.StencilMatrix(grid, owned_stencil(whole, grid), dof=dof)


def test_modified_ilu_does_not_claim_to_solve_a_periodic_laplacian():
    grid = pt.Grid((12, 10), periodic=True)
    neighbours = dict.fromkeys([(1, 0), (-1, 0), (0, 1), (0, -1)], -1.0)
    mat = pt.StencilMatrix(grid, {(0, 0): 4.0} | neighbours)
    mat.setNullSpace(PETSc.NullSpace().create(constant=True))
    ksp = PETSc.KSP().create()
    ksp.setPC(PETSc.PC().createPython(pt.BlockILU(modified=1)))
    ksp.setOperators(mat)
    x, b = mat.createVecs()
    x.setRandom()
    mat.mult(x, b)
    ksp.solve(b, x)
    assert ksp.getConvergedReason() == -11


@pytest.mark.two_or_three
@pytest.mark.parametrize("dof", [1, 2])
@pytest.mark.parametrize("path", ["star", "stencil", "overlap", "aij", "torch", "colours"])
def test_modified_ilu(monkeypatch, path, dof):
    if path == "stencil":
        monkeypatch.setattr("petsctorch.kernels.ilu._factors.is_star", lambda *_: False)
    settings = {"overlap": {"overlap": 50}, "colours": {"ordering": "colours"}}.get(path, {})
    for periodic, decades in ((True, 0), (False, 19)):
        # With an overlap, a rank's box must have no cut to be singular.
        sizes = (12, 3) if path == "overlap" else (40, 31)
        grid = pt.Grid(sizes, periodic=periodic and path != "overlap", proc_sizes=(None, 1))
        for shift in (0, 1e-10):
            mat = diffusion(grid, dof, shift, decades)
            mat = mat.to_aij() if path == "aij" else mat
            context = pt.BlockILU(modified=1, **settings)
            assert fails(mat, context, "torch" if path == "torch" else "cpu") == (shift == 0)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("length", "dof"), [(3, 1), (200, 1), (50, 2)])
def test_lines_across_ranks(length, dof, periodic, backend):
    grid = pt.Grid((length, 1), periodic=(periodic, False), proc_sizes=(None, 1))
    for decades, shift in ((0, 0), (19, 0), (19, 1e-10)):
        mat = diffusion(grid, dof, shift, decades, axes=(0,))
        assert fails(mat, pt.Line(axis="x"), backend) == (shift == 0)


def test_ties_by_a_penalty_do_not_add_up_to_a_failure():
    dense = 2.5 * np.eye(60) - np.eye(60, k=1) - np.eye(60, k=-1)
    dense += 1e11 * np.kron(np.eye(30), [[1, -1], [-1, 1]])
    for backend in ("cpu", "torch"):
        assert not fails(distributed(dense), pt.BlockILU(), backend)


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BlockJacobi", {}),
        ("BlockJacobi", {"factor": "lu", "precision": "adaptive"}),
        ("BlockILU", {}),
        ("BlockILU", {"method": "gauss_seidel", "precision": "single"}),
        ("Line", {"grid": "6", "precision": "single"}),
        ("LowRank", {"rank": 8}),
        ("LowRank", {"rank": 1}),
    ],
)
def test_one_singular_block(name, settings):
    for seed in range(5):
        random = np.random.default_rng(seed)
        weights, units = random.random(8), 10.0 ** random.integers(-2, 3, 48)
        singular = np.eye(8) - np.outer(weights / weights.sum(), np.ones(8))
        for shift in (0, 1e-9):
            dense = np.eye(48)
            dense[-8:, -8:] = singular + shift * np.eye(8)
            mat = distributed(units[:, None] * dense / units, 8)
            assert fails(mat, getattr(pt, name)(**settings)) == (shift == 0)


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    "name", ["BlockJacobi", "BlockILU", "Line", *([] if IS_COMPLEX else ["Multigrid"])]
)
def test_a_preconditioner_is_the_same_in_any_units(name):
    stiff = np.array([[-0.04, 1e6, 8e-10], [0.04, -1e6 - 5e-10, -8e-10], [0, 5e-10, 0]])
    grid, results = pt.Grid((16, 12)), []
    for units in map(np.array, [(1, 1, 1), *permutations([1e19, 1, 1e-3])]):
        centre = units[:, None] * (4.0001 * np.eye(3) - stiff) / units
        stencil = dict.fromkeys([(1, 0), (-1, 0), (0, 1), (0, -1)], -1.0)
        stencil[0, 0] = np.tile(centre, (*grid.shape, 1, 1))
        mat, pc = pt.StencilMatrix(grid, stencil, dof=3), PETSc.PC()
        pc.createPython(getattr(pt, name)()).setOperators(mat)
        x, b = mat.createVecs()
        b.array.reshape(-1, 3)[:] = units
        pc.apply(b, x)
        results.append(x.array.reshape(-1, 3) / units)
    # In some units Multigrid's levels fit float32.
    atol = (1e-5 if name == "Multigrid" else 1e-13) * abs(results[0]).max()
    np.testing.assert_allclose(results[1:], results[:1] * 6, rtol=0, atol=atol)
