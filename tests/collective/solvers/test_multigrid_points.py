"""Multigrid's levels that are smoothed by points: merged, interpolated, and above lines."""

import math

import numpy as np
import pytest
import torch
from mpi4py import MPI
from petsc4py import PETSc
from support.build import needs_real_petsc
from support.elliptic import (
    applied,
    diffusion,
    iterations,
    matrix_of,
    multigrid,
    step,
    unevenly,
    with_advection,
)
from support.stencils import box, star

import petsctorch as pt
from petsctorch.codegen import waves
from petsctorch.codegen.backends import forced
from petsctorch.solvers.pc.multigrid import hierarchy, placement

pytestmark = needs_real_petsc


@pytest.fixture(autouse=True)
def small_levels_go_on(monkeypatch):
    monkeypatch.setattr(placement, "FEWEST_UNKNOWNS", 40)
    monkeypatch.setattr(hierarchy, "_MOST_UNKNOWNS_INVERTED", 30)


def kinds(ksp):
    """Return a letter for each level that is smoothed: merged, interpolated, spline or lines."""
    plans = [level.plan for level in ksp.pc.getPythonContext()._hierarchy.levels[:-1]]
    return "".join(
        "l" if not p.by_points else "m" if p.aggregates else "s" if p.splines else "i"
        for p in plans
    )


def rough(sizes, **more):
    terms = diffusion(np.exp(np.random.default_rng(0).normal(0, 0.5, sizes[::-1])), **more)
    terms[(0,) * len(sizes)] += 1e-2
    return terms


def with_fixed_rows(terms):
    """Identity rows on one face and in a block, whose columns stay."""
    is_fixed = np.zeros(next(iter(terms.values())).shape, bool)
    is_fixed[0] = is_fixed[(slice(3, 6),) * is_fixed.ndim] = True
    return {at: np.where(is_fixed, not any(at), 1e3 * values) for at, values in terms.items()}


def reacting(terms):
    centre = min(terms, key=any)
    terms = {at: values[..., None] * np.array([1.0, 5.0]) for at, values in terms.items()}
    return terms | {centre: terms[centre][..., None] * np.eye(2) + [[30, -10], [-30, 10]]}


def fourth_order(mass):
    far = {step(2, axis, side): 1.0 for axis in (0, 1) for side in (-2, 2)}
    return {at: [20 + mass, -8.0, 2.0][sum(map(abs, at))] for at in box(2)} | far


RING = True, False, True
# The sizes, the periodic axes, the stencil, the unknowns at a point, and the first levels.
CASES = {
    "odd sizes": ((13, 9, 10), False, lambda n: rough(n), 1, "mm"),
    "rings": ((8, 9, 12), RING, lambda n: rough(n, periodic=RING), 1, "mm"),
    "odd rings": ((7, 6, 9), RING, lambda n: rough(n, periodic=RING), 1, "ii"),
    "fixed rows": ((9, 10, 11), False, lambda n: with_fixed_rows(rough(n)), 1, "mm"),
    "reactions": ((9, 8, 10), False, lambda n: reacting(rough(n)), 2, "mm"),
    "reactions in 2D": ((15, 12), False, lambda n: reacting(rough(n)), 2, "ii"),
    "flow": ((33, 30), False, lambda n: with_advection(rough(n), (0.7, -0.4)), 1, "il"),
    "flow in 3D": ((8, 11, 9), False, lambda n: with_advection(rough(n), (0, 0.3, 0.1)), 1, "mm"),
    "fourth order": ((20, 15), (True, False), lambda n: fourth_order(1e-3), 1, "ss"),
}


@pytest.mark.on_ranks(3)
@pytest.mark.parametrize("name", CASES)
def test_any_split_gives_the_serial_cycle_and_its_transpose(comm, name):
    sizes, periodic, make, dof, levels = CASES[name]
    terms, number, results = make(sizes), list(CASES).index(name), []
    x, y = np.random.default_rng(number).standard_normal((2, math.prod(sizes) * dof))
    with forced("torch"):  # Each pattern would compile kernels of its own.
        for ranks in {comm.size: comm, 1: MPI.COMM_SELF}.values():
            grid = unevenly(sizes, number % len(sizes) * (name != "flow"), periodic, ranks)
            ksp = multigrid(matrix_of(terms, grid, dof), "gmres", sweeps=1 + (number % 4 == 1))
            results.append(applied(ksp.pc, grid, x))
            assert kinds(ksp).startswith(levels)
            assert x @ applied(ksp.pc, grid, y, True) == pytest.approx(y @ results[-1], rel=1e-10)
            if name in ("odd sizes", "rings", "odd rings", "fourth order"):
                assert x @ applied(ksp.pc, grid, y) == pytest.approx(y @ results[-1], rel=1e-10)
        assert iterations(ksp) <= 14
    np.testing.assert_allclose(
        results[0], results[-1], rtol=1e-5, atol=1e-6 * abs(results[0]).max()
    )


@pytest.mark.two_or_three
@pytest.mark.parametrize("axis", ["auto", "y"])
@pytest.mark.parametrize("sizes", [(19, 17, 22), (31, 37)])
def test_a_wave_gives_what_one_kernel_after_another_does(monkeypatch, sizes, axis):
    grid, results = unevenly(sizes, len(sizes) - 1), []
    matrix, x = matrix_of(rough(sizes), grid), np.random.default_rng(0).random(math.prod(sizes))
    for least in (math.inf, 0):
        monkeypatch.setattr(waves, "_FEWEST_POINTS", least)
        monkeypatch.setattr(waves, "_FEWEST_SLABS", 0)
        monkeypatch.setattr(waves, "_BYTES_IN_A_SLAB", 1)
        pc = multigrid(matrix, axis=axis).pc
        values, (cycle,) = applied(pc, grid, x), pc.getPythonContext()._cycles.values()
        results.append((values, len(cycle._steps)))
    np.testing.assert_array_equal(results[0][0], results[1][0])
    assert grid.comm.allreduce(results[1][1] - results[0][1]) > 0


@pytest.mark.parametrize(("sizes", "periodic"), [((96, 64), True), ((101, 75), False)])
def test_fourth_order_takes_as_few_iterations_as_second(sizes, periodic):
    matrix = matrix_of(fourth_order(1e-5), unevenly(sizes, 1, periodic))
    assert iterations(multigrid(matrix)) <= 12


def sealed_rooms():
    """Two rooms with closed walls, and identity rows between them."""
    is_wall = np.broadcast_to(abs(np.arange(65) - 32) < 10, (24, 65))
    terms = diffusion(np.where(is_wall, 1e-200, 1.0), held=False)
    return {at: np.where(is_wall, not any(at), v.round(9)) for at, v in terms.items()}


def closed_reactor():
    return reacting(diffusion(np.ones((12, 15)), held=False))


@pytest.mark.parametrize(("make", "dof"), [(sealed_rooms, 1), (closed_reactor, 2)])
def test_the_last_level_pins_every_null_vector(monkeypatch, make, dof):
    monkeypatch.setattr(hierarchy, "_MOST_UNKNOWNS_INVERTED", 300)
    monkeypatch.setattr(placement, "FEWEST_UNKNOWNS", 1000)
    terms = make()
    matrix = matrix_of(terms, unevenly(terms[0, 0].shape[1::-1], 1), dof)
    ksp, (x, b) = multigrid(matrix, "gmres"), matrix.createVecs()
    ksp.setNormType(PETSc.KSP.NormType.PRECONDITIONED)
    x.array[:] = np.sin(np.arange(*x.getOwnershipRange()))
    matrix.mult(x, b)
    with forced("torch"):
        ksp.solve(b, x)
    assert "l" not in kinds(ksp) and ksp.its <= 10
    assert (matrix @ x - b).norm() < 1e-6 * b.norm() and abs(x.array).max() < 10


def test_a_grid_may_be_too_small_to_halve():
    matrix = matrix_of(rough((2, 2)), pt.Grid((2, 2), comm=MPI.COMM_SELF))
    with forced("torch"):
        assert iterations(multigrid(matrix)) <= 4


def test_a_nan_leaves_nothing_behind():
    grid, x = unevenly((9, 11, 13), 2), np.random.default_rng(0).random(9 * 11 * 13)
    pc = multigrid(matrix_of(rough((9, 11, 13)), grid)).pc
    before = applied(pc, grid, x)
    applied(pc, grid, x * np.nan)
    np.testing.assert_array_equal(applied(pc, grid, x), before)


def test_lines_take_over_where_a_points_own_block_is_singular():
    terms = {at: np.full((20, 23), 4.0 if at == (0, 0) else -1.0) for at in star(2)}
    terms[0, 0][8, 8] = 0
    matrix = matrix_of(terms, pt.Grid((23, 20)))
    assert iterations(ksp := multigrid(matrix, "gmres")) <= 20 and set(kinds(ksp)) == {"l"}
    ksp, (x, b) = multigrid(matrix, "gmres", smoother="points"), matrix.createVecs()
    b.set(1)
    ksp.solve(b, x)
    assert ksp.reason == PETSc.KSP.ConvergedReason.DIVERGED_PCSETUP_FAILED


@pytest.mark.parametrize("name", ["rings", "fixed rows", "reactions in 2D", "flow"])
def test_ilu_smooths_on_any_split_and_has_a_transpose(name):
    sizes, periodic, make, dof, _ = CASES[name]
    x, y = np.random.default_rng(0).standard_normal((2, math.prod(sizes) * dof))
    grid = unevenly(sizes, len(sizes) - 1, periodic)
    with forced("torch"):
        ksp = multigrid(matrix_of(make(sizes), grid, dof), "gmres", smoother="ilu")
        forwards, backwards = y @ applied(ksp.pc, grid, x), x @ applied(ksp.pc, grid, y, True)
        assert forwards == pytest.approx(backwards, rel=1e-10)
        assert iterations(ksp) <= 14


@pytest.mark.two_or_three
@pytest.mark.parametrize("unit", [1e-60, 1e60])
@pytest.mark.parametrize("method", ["cg", "fgmres", "gmres"])
def test_only_flexible_methods_get_float32_vectors_and_lose_nothing_by_them(method, unit):
    sizes, counts = (19, 17, 22), []
    matrix = matrix_of(rough(sizes), unevenly(sizes, 2))
    x, b = matrix.createVecs()
    b.set(unit)
    for precision in ("full", "adaptive"):
        ksp = multigrid(matrix, method, precision=precision)
        ksp.setTolerances(rtol=1e-13, atol=0)
        ksp.solve(b, x)
        assert (matrix @ x - b).norm() < 1e-11 * b.norm()
        counts.append(ksp.its)
    ((_, dtype),) = ksp.pc.getPythonContext()._cycles
    assert (dtype == torch.float32) == (method != "gmres") and counts[1] <= counts[0] + 1


@pytest.mark.on_ranks(2)
def test_a_first_solve_in_inference_mode_does_not_spoil_later_ones():
    sizes = 8, 9, 12
    matrix = matrix_of(reacting(rough(sizes, periodic=RING)), unevenly(sizes, 2, RING), 2)
    with forced("torch"):  # Compiled kernels would not notice.
        ksp = multigrid(matrix, "fgmres")
        with torch.inference_mode():
            first = iterations(ksp)
        assert iterations(ksp) == first
        matrix.assemble()
        assert iterations(ksp) == first
