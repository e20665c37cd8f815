import gc

import pytest
import torch
from mpi4py import MPI

import petsctorch as pt
from petsctorch.bridge.scalars import SCALAR
from petsctorch.memory.probes import live_heap


def random_system(nx, ny, dof):
    """Return whole-grid coefficients of every kind, and a right-hand side."""
    torch.manual_seed(0)
    shapes = {(0, 0): (ny, nx, dof, dof), (1, 0): (ny, nx, dof), (0, -1): (ny, nx), (-1, 1): ()}
    whole = {offset: torch.rand(shape, dtype=SCALAR) for offset, shape in shapes.items()}
    whole[0, 0] += 5 * torch.eye(dof)
    return whole, torch.rand(ny, nx, dof, dtype=SCALAR)


def dense_solution(whole, rhs):
    """Solve by torch alone, periodic in x and closed in y."""

    def product(x):
        def at(dx, dy):
            return torch.nn.functional.pad(x.roll(-dx, 1), (0, 0, 0, 0, 1, 1))[1 + dy :][: len(x)]

        own = (whole[0, 0] @ x[..., None])[..., 0] + whole[1, 0] * at(1, 0)
        return own + whole[0, -1][..., None] * at(0, -1) + whole[-1, 1] * at(-1, 1)

    units = torch.eye(rhs.numel(), dtype=SCALAR).view(-1, *rhs.shape)
    matrix = torch.stack([product(unit).flatten() for unit in units], dim=1)
    return torch.linalg.solve(matrix, rhs.flatten()).view(rhs.shape)


@pytest.mark.parametrize(
    "options", ["", "-pc_type bjacobi", "-pc_type mg -pc_mg_levels 2 -mg_levels_pc_type jacobi"]
)
def test_solution_and_gradients_equal_dense_torchs(comm, options):
    grid = pt.Grid((8, 7), periodic=(True, False))
    whole, rhs = random_system(8, 7, 2)
    leaves = [tensor.requires_grad_() for tensor in (rhs, *whole.values())]
    expected = dense_solution(whole, rhs)
    wanted = torch.autograd.grad(expected.abs().pow(3).sum(), leaves)

    own = {offset: c[grid.slices] if c.ndim else c for offset, c in whole.items()}
    x = pt.solve_stencil(grid, own, rhs[grid.slices], rtol=1e-13, options=options)
    torch.testing.assert_close(x, expected[grid.slices], rtol=1e-10, atol=1e-12)
    for found, gradient in zip(
        torch.autograd.grad(x.abs().pow(3).sum(), leaves), wanted, strict=True
    ):
        torch.testing.assert_close(comm.allreduce(found), gradient, rtol=1e-9, atol=1e-12)


def test_gradcheck():
    grid = pt.Grid((3, 2), periodic=(True, False), comm=MPI.COMM_SELF)
    whole, rhs = random_system(3, 2, 2)

    def solve(rhs, *values):
        return pt.solve_stencil(grid, dict(zip(whole, values, strict=True)), rhs, rtol=1e-14)

    inputs = [tensor.requires_grad_() for tensor in (rhs, *whole.values())]
    assert torch.autograd.gradcheck(solve, inputs, fast_mode=True)


def test_the_graph_keeps_only_the_solution_and_the_coefficients():
    grid, saved = pt.Grid(30), []
    rhs = torch.ones(grid.shape, dtype=SCALAR, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        pt.solve_stencil(grid, {0: 2.0, 1: -1.0, -1: -1.0}, rhs, options="-pc_type none")
    assert sum(tensor.numel() for tensor in saved) == rhs.numel() + 3


def test_either_pass_raises_without_convergence():
    grid, laplacian = pt.Grid(30), {0: 2.0, 1: -1.0, -1: -1.0}
    options = "-pc_type none -ksp_max_it 2"
    with pytest.raises(pt.NotConvergedError, match=r"forward .* DIVERGED_MAX_IT after 2"):
        pt.solve_stencil(grid, laplacian, torch.ones(grid.shape, dtype=SCALAR), options=options)
    zeros = torch.zeros(grid.shape, dtype=SCALAR, requires_grad=True)
    x = pt.solve_stencil(grid, laplacian, zeros, options=options)
    with pytest.raises(pt.NotConvergedError, match="adjoint"):
        x.real.sum().backward()


def test_a_bad_right_hand_side_on_one_rank_is_refused_on_all(comm):
    grid = pt.Grid(30)
    with pytest.raises(ValueError, match="rhs has shape"):
        pt.solve_stencil(grid, {0: 1}, torch.ones(grid.shape[0] + (comm.rank == 0), dtype=SCALAR))


def test_a_method_that_tests_no_residual_must_still_solve():
    grid, laplacian = pt.Grid(30), {0: 2.0, 1: -1.0, -1: -1.0}
    rhs = torch.ones(grid.shape, dtype=SCALAR)
    with pytest.raises(pt.NotConvergedError, match="forward"):
        pt.solve_stencil(grid, laplacian, rhs, options="-ksp_type preonly -pc_type jacobi")
    x = pt.solve_stencil(grid, laplacian, rhs, options="-ksp_type preonly -pc_type redundant")
    i = torch.arange(1, 31).to(SCALAR)[grid.slices]
    torch.testing.assert_close(x, i * (31 - i) / 2)


@pytest.mark.skipif(live_heap() is None, reason="needs glibc's heap statistics")
def test_repeated_solves_leave_nothing_behind():
    grid = pt.Grid(30)
    rhs, heap = torch.ones(grid.shape, dtype=SCALAR), []
    centre = torch.logspace(0, 9, 30, dtype=SCALAR)[grid.slices]  # Its rows get scaled.
    for _ in range(3):
        for _ in range(10):
            pt.solve_stencil(grid, {0: centre}, rhs, options="-pc_type none")
        gc.collect()
        heap.append(live_heap())
    assert grid.comm.allreduce(heap[2] - heap[1], max) < 10 * 1000


def gradient_of_a_drift(options):
    grid = pt.Grid((17, 17))
    centre = torch.full(grid.shape, 4.1, dtype=SCALAR, requires_grad=True)
    drift = {(0, 0): centre, (1, 0): -1.2, (-1, 0): -0.8, (0, 1): -1.0, (0, -1): -1.0}
    x = pt.solve_stencil(grid, drift, torch.ones(grid.shape, dtype=SCALAR), options=options)
    return torch.autograd.grad(x.real.sum(), centre)[0]


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    "options",
    [
        "-pc_type mg",
        "-pc_type mg -pc_mg_levels 3 -pc_mg_cycle_type w -mg_levels_ksp_type richardson",
        "-pc_type mg -pc_mg_levels 3 -mg_levels_1_pc_type jacobi",
        "-pc_type mg -pc_mg_levels 3 -pc_mg_distinct_smoothup",
        "-pc_type gamg",
        "-pc_type hmg",
        "-pc_type bjacobi -sub_pc_type mg",
    ],
)
def test_multigrid_gives_the_gradient(options):
    torch.testing.assert_close(gradient_of_a_drift(options), gradient_of_a_drift(""))


@pytest.mark.parametrize(
    "options",
    [
        "-pc_type sor",
        "-pc_type mg -pc_mg_levels 3 -mg_levels_pc_type sor",
        "-pc_type mg -pc_mg_levels 2 -mg_coarse_pc_type sor",
        "-pc_type asm -sub_pc_type gamg -sub_mg_levels_pc_type sor",
    ],
)
def test_a_chosen_part_with_no_transpose_is_named(options):
    with pytest.raises(ValueError, match=r"needs a solver with a transpose.* SOR"):
        gradient_of_a_drift(options)
    gc.collect()
    assert gradient_of_a_drift("-pc_type mg -pc_mg_levels 2").isfinite().all()
