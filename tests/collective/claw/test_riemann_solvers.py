"""Each built-in torch solver against the Fortran of its name, and HLL against exact solutions."""

import gc
from unittest import mock

import numpy as np
import pytest
import torch
from clawpack import pyclaw as serial
from mpi4py import MPI
from support.claw_kernels import DATA, TWINS, num_dim_of, problem, stepped

import petsctorch.claw as pyclaw
from petsctorch.claw.riemann import euler, shallow
from petsctorch.codegen.backends import forced

pytestmark = pytest.mark.skipif(MPI.COMM_WORLD.size > 1, reason="a Riemann solver knows no ranks")
# Plain torch runs the same formulas at a tenth of the cost. The sweeps' tests compile others.
COMPILED = {"burgers_1D", "euler_4wave_2D", "shallow_bathymetry_fwave_1D"}


def both(name, kind="ClawSolver", prepare=lambda state: None, **settings):
    results = []
    for package, language in ((serial, "Fortran"), (pyclaw, "Torch")):
        solver, solution = problem(package, name, kind, kernel_language=language, **settings)
        prepare(solution.state)
        results.append(stepped(solver, solution, 1))
        assert solver.kernel_language == language
        del solver
        gc.collect()
    return results


@pytest.mark.parametrize("name", TWINS)
def test_a_step_equals_the_fortrans(name):
    dim, settings = num_dim_of(name), {}
    if dim > 1 and not TWINS[name].transverse_fault:
        settings = {"dimensional_split": False, "transverse_waves": 2 if dim == 2 else 22}
    with forced("cpu" if name in COMPILED else "torch"):
        expected, found = both(name, limiters=4, **settings)
    for theirs, ours in zip(expected, found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-13, equal_nan=False)


@pytest.mark.parametrize(
    "name", ["shallow_roe_with_efix_1D", "euler_with_efix_1D", "euler_hlle_1D"]
)
def test_sharpclaw_equals_the_fortran_where_its_weights_are_rounding_noise(name):
    def flatten(state):
        state.q[:, 100:] = state.q[:, 99:100] * (1 + 1e-9 * np.sin(np.arange(111)))

    expected, found = both(name, "SharpClawSolver", flatten, contrast=0.1)
    assert np.isfinite(found[0]).all()
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("name", [name for name in TWINS if "_roe_" in TWINS[name].home + "_"])
def test_the_data_reach_every_branch_of_the_entropy_fix(name):
    home, _, solver = TWINS[name].home.partition(".")
    module = {"euler": euler, "shallow": shallow}[home]
    q = torch.tensor(problem(serial, name)[1].q)
    with mock.patch.object(module, "leftward_speed", wraps=module.leftward_speed) as fix:
        getattr(module, solver).normal(q[:, :-1], q[:, 1:], problem_data=DATA, axis=0)
    assert fix.call_count == 2
    for (speed, behind, ahead), _ in fix.call_args_list:
        is_transonic = (behind < 0) & (ahead > 0)
        assert is_transonic.any() and set(speed[~is_transonic].sign().tolist()) == {-1, 1}


def hll_solution(solver, initial, time, cells=400):
    solver.all_bcs = pyclaw.BC.extrap
    domain = pyclaw.Domain([-1.0], [1.0], [cells])
    (x,) = domain.grid.p_centers
    state = pyclaw.State(domain, len(initial(x)))
    state.q[...], state.problem_data["grav"] = initial(x), 1.0
    solver.evolve_to_time(pyclaw.Solution(state, domain), time)
    return x, state.q


def test_hll_from_one_bound_opens_a_transonic_fan_and_leaves_rest_alone():
    burgers = pyclaw.hll_solver(lambda q: q[0] ** 2 / 2, lambda q: q)
    solver = pyclaw.ClawSolver1D(burgers)
    x, (q,) = hll_solution(solver, lambda x: [np.where(x < -0.6, 0, np.sign(x))], 0.3)
    exact = np.where(x < -0.75, 0, np.clip(x / 0.3, -1, 1))
    assert abs(q - exact).mean() < 5e-3 and not q[:10].any()
    assert (solver.num_eqn, solver.num_waves, solver.kernel_language) == (1, 2, "Torch")


def test_hll_from_speeds_in_any_order_breaks_a_dam():
    def flux(q, problem_data):
        return [q[1], q[1] ** 2 / q[0] + problem_data["grav"] * q[0] ** 2 / 2]

    def speeds(q, problem_data):
        u, c = q[1] / q[0], (problem_data["grav"] * q[0]).sqrt()
        return u + c, u, u - c

    solver = pyclaw.SharpClawSolver1D(pyclaw.hll_solver(flux, speeds))
    x, (h, hu) = hll_solution(solver, lambda x: [np.where(x < 0, 3.0, 1.0), 0 * x], 0.3, 100)
    # The middle state lies on both the rarefaction's curve and the shock's.
    h_m, u_m = h[x > 0][0], (hu / h)[x > 0][0]
    assert u_m == pytest.approx(2 * (3**0.5 - h_m**0.5), rel=5e-3)
    assert u_m == pytest.approx((h_m - 1) * ((1 / h_m + 1) / 2) ** 0.5, rel=5e-3)
    assert h.mean() == pytest.approx(2, abs=1e-9)


def test_hll_names_what_is_wrong_with_its_functions():
    with pytest.raises(TypeError, match=r"flux must take \(q\), then .* it takes \(q, gamma\)"):
        pyclaw.hll_solver(lambda q, gamma: q, abs)
    solver = pyclaw.ClawSolver1D(pyclaw.hll_solver(lambda q: [q[0]], lambda q: 1.0))
    with pytest.raises(ValueError, match="the flux has 1 entries, but q has 2"):
        hll_solution(solver, lambda x: [x, x], 0.1)
    solver = pyclaw.ClawSolver1D(pyclaw.hll_solver(lambda q: q, lambda q: None))
    with pytest.raises(ValueError, match="speeds must return tensors or numbers, not None"):
        hll_solution(solver, lambda x: [x], 0.1)


def test_a_lake_stays_at_rest_under_transverse_waves():
    name, rp = "shallow_bathymetry_fwave_2D", shallow.shallow_bathymetry
    solver, solution = problem(pyclaw, name, rp=rp, dimensional_split=False, dt_max=0.005)
    solution.q[0], solution.q[1:] = 1 - solution.aux[0], 0
    solution.problem_data.update(DATA)
    before = solution.q.copy()
    with forced("torch"):
        np.testing.assert_allclose(stepped(solver, solution)[0], before, rtol=0, atol=1e-14)
