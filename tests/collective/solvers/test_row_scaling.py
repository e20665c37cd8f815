"""`petsctorch solve` and `solve_stencil` agree with SciPy, however the rows are scaled."""

import numpy as np
import pyamg
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from support.matrices import distributed, gathered, scattered
from support.stencils import dense_stencil, owned_stencil, star

import petsctorch as pt
from petsctorch.bridge.scalars import SCALAR
from petsctorch.cli import _trial as trial
from petsctorch.cli._comparison import compare
from petsctorch.solvers.database import as_options

SIDE = 17
RIM = np.pad(np.zeros((SIDE - 2,) * 2, bool), 1, constant_values=True)
PENALTIES = [1e10, 1e20, 1e30]
SYMMETRIC = ["-ksp_type cg", "-ksp_type cg -pc_type gamg", "-ksp_type minres -pc_type jacobi"]
GENERAL = [
    "",
    "-pc_type none",
    "-pc_type bjacobi -mat_type baij",
    "-pc_type gamg",
    "-ksp_type bcgs -pc_python_type petsctorch.BlockILU",
    "-ksp_type fgmres -pc_type asm",
    "-ksp_type preonly -pc_type redundant",
]


def laplacian():
    return pyamg.gallery.poisson((SIDE, SIDE)).toarray()


def row_scales(kind, shape, seed=0):
    random = np.random.default_rng(seed)
    return {
        "random": 10.0 ** random.integers(-15, 16, shape),
        "a few tiny": np.where(random.random(shape) < 0.05, 1e-25, 1),
        "half tiny": np.where(np.arange(np.prod(shape)).reshape(shape) < 150, 1e-20, 1),
        "all tiny": np.full(shape, 1e-170),
    }[kind]


def command(dense, b, options=""):
    matrix = distributed(dense)
    solution = matrix.createVecRight()
    with trial.setting(as_options(options)):
        return trial.solve(matrix, scattered(b, matrix), solution), gathered(solution)


def direct(dense, b):
    sizes = abs(dense).max(axis=1)
    return scipy.sparse.linalg.spsolve(scipy.sparse.csc_array(dense / sizes[:, None]), b / sizes)


def assert_solves(dense, b, options=""):
    outcome, x = command(dense, b, options)
    expected = direct(dense, b)
    assert outcome.converged, outcome
    np.testing.assert_allclose(x, expected, rtol=0, atol=2e-6 * abs(expected).max())
    return outcome


def test_petscs_own_scaling_does_not_change_the_equations():
    near_identity = np.eye(SIDE**2) + 0.02 * laplacian()
    assert_solves(near_identity, np.ones(SIDE**2), "-pc_type bjacobi -ksp_diagonal_scale true")


@pytest.mark.parametrize("options", ["-pc_type bjacobi", "-ksp_type cg -pc_type redundant"])
def test_small_units_are_no_zero_pivot(options):
    assert_solves(1e-18 * laplacian(), np.ones(SIDE**2), options)


def with_penalty(penalty):
    values = np.random.default_rng(0).random(SIDE**2)
    return laplacian() + np.diag(penalty * RIM.ravel()), 0.01 + penalty * RIM.ravel() * values


@pytest.mark.parametrize(
    "options",
    [
        *GENERAL,
        *SYMMETRIC,
        "-ksp_type cg -ksp_norm_type unpreconditioned",
        "-ksp_type cg -pc_type none",
    ],
)
def test_boundary_values_by_a_penalty(options):
    for penalty in PENALTIES:
        assert_solves(*with_penalty(penalty), options)


@pytest.mark.two_or_three
@pytest.mark.parametrize("options", GENERAL)
@pytest.mark.parametrize("kind", ["random", "a few tiny", "half tiny", "all tiny"])
def test_scaled_rows(kind, options):
    scales, b = row_scales(kind, SIDE**2), np.random.default_rng(1).random(SIDE**2)
    assert_solves(scales[:, None] * laplacian(), scales * b, options)


@pytest.mark.parametrize("seed", range(6))
def test_random_systems_with_zeros_on_the_diagonal(seed):
    random = np.random.default_rng(seed)
    dense = random.normal(size=(24, 24)) * (random.random((24, 24)) < 0.3)
    dense += 5 * np.roll(np.eye(24), 1, 0)
    np.fill_diagonal(dense, 0)
    scales, b = row_scales("random", 24, seed), random.normal(size=24)
    for rhs in (scales * b, np.ones(24), np.eye(24)[0]):
        assert_solves(scales[:, None] * dense, rhs, "-pc_type none")


def test_scaling_changes_no_iteration():
    scales, b = row_scales("random", SIDE**2), np.ones(SIDE**2)
    plain, scaled = (assert_solves(s[:, None] * laplacian(), s * b) for s in (b, scales))
    assert (plain.rows_scaled, scaled.rows_scaled) == (False, True)
    assert abs(plain.iterations - scaled.iterations) <= 5


@pytest.mark.parametrize("options", ["-pc_type bjacobi", "-ksp_type cg"])
def test_a_source_in_a_good_conductor_is_not_overlooked(options):
    faces = np.where((np.arange(26) > 8) & (np.arange(26) < 15), 1e9, 1.0)
    dense = np.diag(faces[:-1] + faces[1:]) - np.diag(faces[1:-1], 1) - np.diag(faces[1:-1], -1)
    outcome, x = command(dense, np.ones(25), options)
    assert outcome.converged
    np.testing.assert_allclose(x, direct(dense, np.ones(25)), rtol=1e-4)


@pytest.mark.parametrize("options", ["", "-ksp_type cg", "-ksp_type preonly -pc_type redundant"])
def test_a_system_with_no_solution_fails(options):
    faces = np.pad(np.random.default_rng(0).random(11), 1)
    dense = np.diag(faces[:-1] + faces[1:]) - np.diag(faces[1:-1], 1) - np.diag(faces[1:-1], -1)
    assert not command(dense, np.ones(12), f"{options} -ksp_max_it 200")[0].converged


def test_one_sweep_does_not_pass_for_a_solution():
    outcome, _ = command(*with_penalty(1e20), "-ksp_type preonly -pc_type jacobi")
    assert (outcome.converged, outcome.reason) == (False, "DIVERGED_TRUE_RESIDUAL")


@pytest.mark.parametrize("options", ["", "-ksp_type cg"])
def test_every_candidate_of_a_comparison_works_for_its_answer(options):
    dense, b = with_penalty(1e30)
    matrix = distributed(dense)
    solution = matrix.createVecRight()
    with trial.setting(as_options(options)):
        outcomes = [c.outcome for c in compare(matrix, scattered(b, matrix), solution) if c.outcome]
    assert len(outcomes) >= 8
    assert all(o.converged and o.iterations > 2 and o.scaled_residual <= 1e-8 for o in outcomes)
    np.testing.assert_allclose(gathered(solution), direct(dense, b), rtol=0, atol=2e-6)


def assert_stencil_solves(whole, rhs, options):
    """Compare x, and the gradient by the rows' sources in the rows' own units."""
    grid, dof = pt.Grid((SIDE, SIDE)), rhs.shape[-1]
    dense = dense_stencil(whole, grid.sizes, grid.periodic, dof)
    sizes, weights = abs(dense).max(axis=1), np.random.default_rng(2).random(rhs.shape)
    expected = direct(dense, rhs.ravel())
    adjoint = direct((dense / sizes[:, None]).T, weights.ravel())

    own = {o: torch.tensor(c, dtype=SCALAR) for o, c in owned_stencil(whole, grid).items()}
    b = torch.tensor(rhs[grid.slices], dtype=SCALAR, requires_grad=True)
    x = pt.solve_stencil(grid, own, b, options=options)
    (x.real * torch.tensor(weights[grid.slices])).sum().backward()
    in_units = b.grad.resolve_conj().numpy() * sizes.reshape(rhs.shape)[grid.slices]
    for found, wanted in ((x.detach().numpy(), expected), (in_units, adjoint)):
        atol = 1e-7 * abs(wanted).max()
        np.testing.assert_allclose(found, wanted.reshape(rhs.shape)[grid.slices], rtol=0, atol=atol)


STENCIL_SOLVERS = [
    "",
    "-pc_type none",
    "-ksp_pc_side right -pc_python_type petsctorch.Line",
    "-pc_type mg -pc_mg_levels 3",
]


@pytest.mark.two_or_three
@pytest.mark.parametrize("options", [*STENCIL_SOLVERS, *SYMMETRIC[:2]])
def test_a_stencil_with_a_penalty(options):
    for penalty in PENALTIES[::2]:
        whole = dict.fromkeys(star(2), np.array(-1.0)) | {(0, 0): 4 + penalty * RIM}
        assert_stencil_solves(whole, with_penalty(penalty)[1].reshape(SIDE, SIDE, 1), options)


@pytest.mark.two_or_three
@pytest.mark.parametrize("options", STENCIL_SOLVERS)
@pytest.mark.parametrize("kind", ["random", "a few tiny", "half tiny", "all tiny"])
def test_a_stencil_with_scaled_rows(kind, options):
    random, scales = np.random.default_rng(3), row_scales(kind, (SIDE, SIDE, 2))
    whole = {offset: -scales * (1 + 0.2 * offset[0]) for offset in star(2)}
    whole[0, 0] = scales[..., None] * (4.2 * np.eye(2) - 0.1 * random.random((SIDE, SIDE, 2, 2)))
    whole[1, 0][:, -1] = np.nan  # Past the edge, and never read.
    assert_stencil_solves(whole, scales * random.random(scales.shape), options)


def test_a_tolerance_below_rounding_gives_what_rounding_allows():
    grid = pt.Grid(20_000)
    x = pt.solve_stencil(grid, {0: 2.0, 1: -1.0, -1: -1.0}, torch.ones(grid.shape, dtype=SCALAR))
    i = torch.arange(1, 20_001).to(SCALAR)[grid.slices]
    torch.testing.assert_close(x, i * (20_001 - i) / 2, rtol=1e-6, atol=0)


def test_an_absolute_tolerance_keeps_its_meaning():
    b = np.ones(SIDE**2)
    outcome, x = command(laplacian(), b, "-ksp_rtol 0 -ksp_atol 1e-3")
    assert outcome.converged and 1e-5 < np.linalg.norm(b - laplacian() @ x) <= 1e-3
