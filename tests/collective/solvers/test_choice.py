"""The default solver follows the matrix, and gives way to options."""

import re

import numpy as np
import pytest
import torch
from petsc4py import PETSc
from support.build import needs_real_petsc
from support.stencils import dense_stencil, owned_stencil

import petsctorch as pt
from petsctorch.bridge.scalars import SCALAR
from petsctorch.solvers import choice
from petsctorch.solvers.database import as_options, with_defaults
from petsctorch.solvers.mat.stencil.product import stencil_of
from petsctorch.solvers.survey import surveyed

LARGE = 300


def step(wx, wy, shift=1.0, drift=0.0):
    links = {(-1, 0): -wx - drift, (1, 0): -wx, (0, -1): -wy, (0, 1): -wy}
    return links | {(0, 0): shift + 2 * (wx + wy) + drift}


@pytest.fixture
def viewed(comm, tmp_path):
    """Solve, and return what -ksp_view says, the solution, and the iterations."""
    path = comm.bcast(tmp_path / "view.txt")

    def solve(grid, coefficients, options="", rhs=None, **more):
        rhs = torch.ones(grid.shape, dtype=SCALAR) if rhs is None else rhs
        options += f" -ksp_view ascii:{path}::append -ksp_converged_reason ascii:{path}::append"
        if comm.rank == 0:
            path.write_text("")
        x = pt.solve_stencil(grid, coefficients, rhs, options=options, **more)
        text = comm.bcast(path.read_text() if comm.rank == 0 else None)
        return text, x, sum(map(int, re.findall(r"due to \w+ iterations (\d+)", text)))

    return solve


def test_stiffness_is_that_of_the_slow_mixture_in_any_units(comm):
    grid, rates = pt.Grid((2000, 2000), periodic=True), 1e6 * torch.tensor([[1.0, -2], [-1, 2]])
    blocks = {at: value * torch.eye(2).double() for at, value in step(3, 50).items()}
    blocks[0, 0] += rates
    rows, columns = torch.tensor([[1e9], [-1.0]]), torch.tensor([1e-5, 7.0])
    mat = pt.StencilMatrix(
        grid, {o: (rows * b * columns)[None, None] for o, b in blocks.items()}, dof=2
    )
    assert surveyed(stencil_of(mat), comm).stiffness == pytest.approx((6, 100), rel=1e-3)


@pytest.mark.two_or_three
@needs_real_petsc
@pytest.mark.parametrize(
    ("coefficients", "method", "chosen"),
    [
        (step(1e-7, 1e-7), "cg", "BlockJacobi"),
        (step(1e-3, 1e4), "cg", "(Line -pc_torch_axis y|BlockILU)"),
        (step(1, 1, drift=1), "bcgs", "BlockILU"),
        ({(0, 0): 2.0, (-1, 0): -1.0, (0, -1): -1.0}, "bcgs", "BlockILU"),
        (step(1, 1, shift=0), "cg", "Multigrid"),
    ],
)
def test_the_view_says_what_was_chosen_and_why(viewed, coefficients, method, chosen):
    text, _, iterations = viewed(pt.Grid((LARGE, LARGE)), coefficients)
    assert f"type: {method}" in text and iterations < 40
    assert re.search(rf"chose petsctorch\.{chosen}.* stiffness of \S+ along x", text)


@pytest.mark.parametrize(
    ("options", "method", "is_chosen", "words"),
    [
        ("-pc_torch_precision single", "cg", True, "precision of the factors: single"),
        ("-ksp_type minres", "minres", True, ""),
        ("-ksp_gmres_restart 7", "gmres", True, "restart=7"),
        ("-ksp_type richardson", "richardson", False, "petsctorch.BlockILU"),
        ("-pc_torch_method gauss_seidel", "gmres", False, "Gauss-Seidel"),
        ("-pc_python_type petsctorch.Line", "gmres", False, "petsctorch.Line"),
        ("-pc_type jacobi", "gmres", False, "type: jacobi"),
    ],
)
def test_options_keep_their_meaning(viewed, options, method, is_chosen, words):
    text, _, _ = viewed(pt.Grid((9, 8)), step(1, 1), options)
    assert f"type: {method}" in text and ("chose" in text) == is_chosen and words in text


@pytest.mark.two_or_three
@needs_real_petsc
@pytest.mark.parametrize("is_closed", [False, True])
def test_flow_through_very_uneven_rock_needs_no_option(viewed, is_closed):
    grid, random = pt.Grid((220, 120)), np.random.default_rng(0)
    k = np.exp(4 * random.standard_normal((120, 220)))
    across = np.pad(2 / (1 / k[1:] + 1 / k[:-1]), ((1, 1), (0, 0)))
    along = np.pad(2 / (1 / k[:, 1:] + 1 / k[:, :-1]), ((0, 0), (1, 1)))
    along[:, [0, -1]] = 0 if is_closed else 2 * k[:, [0, -1]]
    links = {(-1, 0): along[:, :-1], (1, 0): along[:, 1:], (0, -1): across[:-1], (0, 1): across[1:]}
    whole = {offset: -link for offset, link in links.items()} | {(0, 0): sum(links.values())}
    wells = torch.zeros(120, 220, dtype=SCALAR)
    wells[30, 20], wells[90, 200] = 1, -1
    own = owned_stencil(whole, grid)
    _, x, iterations = viewed(grid, own, rhs=wells[grid.slices], null_space=is_closed)
    residual = pt.StencilMatrix(grid, own) @ pt.as_vec(x) - pt.as_vec(wells[grid.slices].clone())
    assert residual.norm() < 1e-7 and iterations < 150


@needs_real_petsc
def test_a_strong_axis_with_closed_ends_hides_no_stiffness(viewed):
    grid, layers = pt.Grid((LARGE, LARGE)), step(1, 1e4, shift=0)
    centre = np.full((LARGE, 1), layers[0, 0])
    centre[[0, -1]] -= 1e4
    text, _, _ = viewed(grid, owned_stencil(layers | {(0, 0): centre}, grid))
    assert float(re.search(r"stiffness of (\S+) along x", text)[1]) > 1000


def test_an_indefinite_matrix_falls_back_on_gmres(viewed):
    grid, waves = pt.Grid((12, 11)), step(1, 1, shift=-0.2)
    text, x, _ = viewed(grid, waves)
    assert "DIVERGED_INDEFINITE" in text and "type: gmres" in text
    dense = dense_stencil(waves, grid.sizes, grid.periodic, 1)
    expected = np.linalg.solve(dense, np.ones(len(dense))).reshape(11, 12)
    np.testing.assert_allclose(x, expected[grid.slices], atol=1e-7)
    strict = pt.solve_stencil(
        grid, waves, torch.ones(grid.shape, dtype=SCALAR), options="-ksp_error_if_not_converged"
    )
    np.testing.assert_allclose(strict, expected[grid.slices], atol=1e-7)


@pytest.mark.two_or_three
@needs_real_petsc
def test_the_choice_follows_a_step_that_grows_and_shrinks():
    mat, names = pt.StencilMatrix(pt.Grid((LARGE, LARGE)), step(1, 1)), []
    x, b = mat.createVecs()
    b.setRandom()
    with with_defaults(
        "", as_options("-ksp_rtol 1e-8") | choice.defaults("", "bcgs", pt.BlockJacobi)
    ):
        ksp = PETSc.KSP().create()
        ksp.setOperators(mat)
        ksp.setFromOptions()
        for shift in (1e9, 1, 1e-8, 1e9):
            mat.coefficients[0, 0].fill_(4 + shift)
            for _ in range(40 if shift > 1 else 4):
                mat.assemble()
                ksp.solve(b, x)
                assert ksp.is_converged
            names.append(choice.name_of(ksp.getPC()).removeprefix("petsctorch."))
    assert names == ["BlockJacobi", "BlockILU", "Multigrid", "BlockJacobi"]
