"""Singular stencil systems, against torch's pseudo-inverse."""

import numpy as np
import pytest
import torch
from petsc4py import PETSc
from support.stencils import dense_stencil, star

import petsctorch as pt
from petsctorch.bridge.scalars import SCALAR

SHAPE = (5, 6)


def closed_box(rates, *, conserving):
    """Jumps at (4, ny, nx) `rates`, periodic in x and closed in y. Rows or columns add up to 0."""
    inside = torch.ones(4, *rates.shape[1:])
    offsets = [offset for offset in star(2) if any(offset)]
    inside[offsets.index((0, -1)), 0] = inside[offsets.index((0, 1)), -1] = 0
    links = dict(zip(offsets, rates * inside, strict=True))
    moved = (link.roll(o[::-1], (0, 1)) if conserving else link for o, link in links.items())
    return {offset: -link for offset, link in links.items()} | {(0, 0): sum(moved)}


def as_dense(whole):
    numbers = torch.arange(30).view(SHAPE)
    return sum(
        values.reshape(30, 1) * torch.eye(30)[numbers.roll((-dy, -dx), (0, 1)).flatten()]
        for (dx, dy), values in whole.items()
    )


def own(grid, whole):
    return {offset: values[grid.slices] for offset, values in whole.items()}


@pytest.mark.parametrize("options", ["", "-pc_type jacobi"])
@pytest.mark.parametrize("kind", ["constant", "turning"])
def test_solution_and_gradients_are_the_pseudo_inverses(comm, kind, options):
    torch.manual_seed(0)
    grid = pt.Grid(SHAPE[::-1], periodic=(True, False))
    rates, goal, weights = ((torch.rand(n, *SHAPE) + 0.5).to(SCALAR) for n in (4, 1, 1))
    leaves = rates.requires_grad_(), goal.requires_grad_()
    whole = closed_box(rates, conserving=kind == "turning")
    dense = as_dense(whole)
    rhs = dense @ goal.flatten()
    expected = (torch.linalg.pinv(dense, rtol=1e-12) @ rhs).view(SHAPE)
    wanted = torch.autograd.grad((expected * weights).real.sum(), leaves, retain_graph=True)

    null = torch.linalg.svd(dense.detach().real)[2][-1].view(SHAPE)[grid.slices]
    settings = {"null_space": "constant" if kind == "constant" else null, "options": options}
    x = pt.solve_stencil(grid, own(grid, whole), rhs.view(SHAPE)[grid.slices], **settings)
    torch.testing.assert_close(x, expected[grid.slices], rtol=0, atol=1e-8)
    found = torch.autograd.grad((x * weights[0][grid.slices]).real.sum(), leaves)
    torch.testing.assert_close([comm.allreduce(g) for g in found], wanted, rtol=0, atol=1e-7)


def test_a_system_with_no_solution_is_never_a_success():
    grid = pt.Grid(SHAPE[::-1], periodic=(True, False))
    ones = torch.ones(grid.shape, dtype=SCALAR)
    even = own(grid, closed_box(torch.ones(4, *SHAPE, dtype=SCALAR), conserving=False))
    with pytest.raises(ValueError, match=r"no solution: 1 of rhs .* subtract the mean"):
        pt.solve_stencil(grid, even, ones, null_space=True)
    few = {"options": "-ksp_max_it 40"}
    with pytest.raises(pt.NotConvergedError, match=r"Try .* give its null_space"):
        pt.solve_stencil(grid, even, ones, **few)

    torch.manual_seed(0)
    whole = closed_box(torch.rand(4, *SHAPE, dtype=torch.float64), conserving=False)
    with pytest.raises(pt.NotConvergedError, match="give transposed_null_space"):
        pt.solve_stencil(grid, own(grid, whole), ones, null_space=True, **few)
    left = torch.linalg.svd(as_dense(whole))[0][:, -1].reshape(SHAPE)[grid.slices]
    with pytest.raises(ValueError, match="no solution"):
        pt.solve_stencil(grid, own(grid, whole), ones, null_space=True, transposed_null_space=left)


def test_each_unknown_gets_the_constant_that_it_has_for_as_long_as_it_does():
    grid, link = pt.Grid(12, periodic=True), -torch.ones(1, 3, dtype=SCALAR)
    centre = link.new_tensor([[2, 2.5, 2]])
    mat = pt.StencilMatrix(grid, {-1: link, 0: centre, 1: link}, dof=3, null_space="constant")
    for each in (mat, mat.to_aij()):
        for space in (each.getNullSpace(), each.getTransposeNullSpace()):
            assert len(space.getVecs()) == 2 and space.test(mat)
    mat.shift(1.0)
    assert not mat.getNullSpace() and not mat.getTransposeNullSpace()
    mat.coefficients[0,].fill_(2)
    mat.assemble()
    assert len(mat.getNullSpace().getVecs()) == 3


def test_a_ksp_gives_the_least_squares_solution():
    grid, whole = pt.Grid(9, periodic=True), {(-1,): -1.5, (0,): 2.0, (1,): -0.5}
    ksp = PETSc.KSP().create()
    ksp.setOperators(mat := pt.StencilMatrix(grid, whole, null_space=True))
    ksp.getPC().setType("jacobi")
    ksp.setTolerances(rtol=1e-12)
    x, b = mat.createVecs()
    b.array = (values := np.arange(9.0) ** 2)[grid.slices]
    ksp.solve(b, x)
    expected = np.linalg.pinv(dense_stencil(whole, (9,), (True,), 1)) @ values
    np.testing.assert_allclose(x.array, expected[grid.slices], atol=1e-9)


def test_vectors_that_are_no_null_space_are_refused_on_all_ranks(comm):
    grid, laplacian = pt.Grid(9), {-1: -1.0, 0: 2.0, 1: -1.0}
    ones = torch.ones(grid.shape)
    for given, error, words in (
        ("constant", ValueError, r"leaves up to 0\.33 .* closed edge"),
        (ones, ValueError, "does not take null_space to zero"),
        ([ones, 2 * ones], ValueError, "vector 1 of null_space"),
        (ones * torch.nan, ValueError, "not finite"),
        (ones[comm.rank == 0 :], ValueError, "has shape"),
        ("constants", TypeError, "'constants'"),
    ):
        with pytest.raises(error, match=words):
            pt.StencilMatrix(grid, laplacian, null_space=given)
