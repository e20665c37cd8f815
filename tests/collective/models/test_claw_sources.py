import numpy as np
import pytest
import torch
from clawpack import riemann
from mpi4py import MPI
from support.build import needs_real_petsc

import petsctorch as pt
import petsctorch.claw as pyclaw


def advection(solver, cells, source, courant=0.5):
    """Return a periodic problem on the unit box whose velocity is 1 along x."""
    solver.all_bcs, solver.implicit_source = pyclaw.BC.periodic, source
    solver.cfl_desired, solver.cfl_max, solver.dt_initial = courant, 1.0, 0.3
    domain = pyclaw.Domain([0.0] * len(cells), [1.0] * len(cells), cells)
    state = pyclaw.State(domain, 1)
    state.problem_data.update(u=1.0, v=0.0)
    state.q[0] = exact(state.grid.p_centers[0], 0.0)
    return pyclaw.Solution(state, domain)


def exact(x, t, lib=np):
    return 1.5 + lib.sin(2 * np.pi * (x - t)) * lib.exp(-t) / 2


def reaction(q, t, x):
    """Nonlinear, and forced so that `exact` solves the problem with a diffusion of 0.02."""
    known = exact(x[..., :1], t[..., None], torch)
    return known**2 - q**2 + (known - 1.5) * (0.02 * 4 * np.pi**2 - 1)


def classic():
    solver = pyclaw.ClawSolver1D(riemann.advection_1D)
    solver.limiters = 0
    return solver


def sharpclaw():
    return pyclaw.SharpClawSolver1D(riemann.advection_1D)


def classic_2d():
    solver = pyclaw.ClawSolver2D(riemann.advection_2D)
    solver.limiters = 0
    return solver


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("make", [classic, sharpclaw, classic_2d])
@needs_real_petsc
def test_splitting_is_second_order(comm, make):
    def error(cells):
        solver = make()
        source = pyclaw.ImplicitSource(reaction, diffusion=0.02, rtol=1e-9)
        solution = advection(solver, [cells, 7][: solver.num_dim], source, courant=0.8)
        solver.evolve_to_time(solution, 0.25)
        state = solution.state
        return comm.allreduce(np.abs(state.q[0] - exact(state.grid.p_centers[0], 0.25)).max(), max)

    assert np.log2(error(20) / error(40)) == pytest.approx(2, abs=0.2)


@pytest.mark.two_or_three
@needs_real_petsc
def test_time_alone_is_second_order(comm):
    def result(steps):
        solver = sharpclaw()
        solution = advection(
            solver, [24], pyclaw.ImplicitSource(reaction, diffusion=0.02, rtol=1e-9)
        )
        solver.dt_variable, solver.dt = False, 0.125 / steps
        solver.evolve_to_time(solution, 0.125)
        return np.concatenate(comm.allgather(solution.state.q[0]))

    coarse, middle, fine = map(result, (4, 8, 16))
    assert np.log2(np.abs(coarse - middle).max() / np.abs(middle - fine).max()) == pytest.approx(
        2, abs=0.1
    )


@pytest.mark.two_or_three
@pytest.mark.parametrize("make", [classic, sharpclaw])
@needs_real_petsc
def test_stiffness_leaves_the_step_at_the_courant_limit(make):
    def steps(source):
        solver = make()
        solution = advection(solver, [20], source)
        solver.evolve_to_time(solution, 0.2)
        return solver.status["numsteps"], solution.state.q

    stiff = pyclaw.ImplicitSource(
        lambda q, k: k[..., None] * (2 - q), diffusion=1e3, parameters={"k": 1e8}
    )
    (plain_steps, _), (stiff_steps, q) = steps(None), steps(stiff)
    assert stiff_steps == plain_steps
    np.testing.assert_allclose(q, 2, atol=1e-8)


@needs_real_petsc
def test_diffusion_takes_conditions_on_closed_faces():
    solver = classic()
    ends = {"x-": pt.Dirichlet(0), "x+": pt.Dirichlet(1)}
    solution = advection(solver, [12], pyclaw.ImplicitSource(diffusion=1e3, boundaries=ends))
    solver.all_bcs, solver.dt_variable, solver.dt = pyclaw.BC.extrap, False, 0.1
    solution.state.problem_data["u"] = 0.0
    solver.evolve_to_time(solution, 0.5)
    np.testing.assert_allclose(solution.state.q[0], solution.state.grid.p_centers[0], atol=1e-9)


def test_a_failed_cell_is_named_on_all_ranks():
    solver = classic()
    source = pyclaw.ImplicitSource(lambda q, x: torch.sqrt(0.95 - x) * q)
    with pytest.raises(ArithmeticError, match=r"cell \(11,\) of the patch"):
        solver.evolve_to_time(advection(solver, [12], source), 0.1)


def test_multistep_methods_are_refused():
    solver = sharpclaw()
    solver.time_integrator, solver.lmm_steps = "SSPLMMk2", 3
    with pytest.raises(ValueError, match="SSPLMMk2"):
        solver.evolve_to_time(advection(solver, [12], pyclaw.ImplicitSource(diffusion=1)), 0.1)


def at_rest(source, value=1.0):
    """Run a uniform q, which advection leaves alone, to t = 1."""
    solver = classic()
    solution = advection(solver, [6], source)
    solution.state.q[...] = value
    solver.evolve_to_time(solution, 1.0)
    return solution.state.q


@pytest.mark.two_or_three
def test_a_source_reads_its_closure_and_parameters_in_every_run():
    rate = [1.5]
    # The second term is invisible in the cell that is traced.
    source = pyclaw.ImplicitSource(
        lambda q, k: -k[..., None] * torch.where(q < 0.999, rate[0] * q, 1.5 * q),
        parameters={"k": 1.0},
    )
    np.testing.assert_allclose(at_rest(source), np.exp(-1.5), rtol=1e-5)
    rate[0] = 3.0
    np.testing.assert_allclose(at_rest(source), np.exp(-3), rtol=2e-3)
    source.parameters = {"k": 2.0}
    np.testing.assert_allclose(at_rest(source, 1e-20) / 1e-20, np.exp(-6), rtol=1e-5)


@pytest.mark.two_or_three
@needs_real_petsc
def test_a_source_reads_its_diffusion_in_every_run():
    def amplitude():
        solver = classic()
        solution = advection(solver, [12], source)
        solver.evolve_to_time(solution, 0.25)
        return np.ptp(np.concatenate(MPI.COMM_WORLD.allgather(solution.state.q[0])))

    diffusivity = 0.0
    source = pyclaw.ImplicitSource(diffusion=lambda x: diffusivity + 0 * x)
    without = amplitude()
    diffusivity = 0.1
    assert amplitude() / without == pytest.approx(np.exp(-0.1 * 4 * np.pi**2 / 4), rel=0.05)


@pytest.mark.two_or_three
@needs_real_petsc
@pytest.mark.filterwarnings("error::UserWarning")
def test_another_solver_for_the_diffusion_draws_no_warning():
    options = {"ksp_type": "preonly", "pc_type": "redundant"}
    np.testing.assert_allclose(at_rest(pyclaw.ImplicitSource(diffusion=0.1, options=options)), 1)


def test_a_parameter_called_x_is_used():
    source = pyclaw.ImplicitSource(lambda q, x: -x[..., None] * q, parameters={"x": 2.0})
    solution = advection(solver := classic(), [20], source)
    solution.state.q[...] = 1
    solver.evolve_to_time(solution, 0.25)
    np.testing.assert_allclose(solution.state.q, np.exp(-0.5), rtol=1e-6)
