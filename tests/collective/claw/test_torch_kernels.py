"""Solvers with `kernel_language = "Torch"`: on any ranks, on a device, and where they give way."""

import contextlib
import gc
from unittest import mock

import numpy as np
import pytest
import torch
from clawpack import pyclaw as serial
from clawpack import riemann
from mpi4py import MPI
from support.build import needs_real_petsc
from support.claw import RK4
from support.claw_kernels import problem, stepped
from support.devices import ELSEWHERE
from support.gpu.claw_checks import pyclaw_matches_its_fortran

import petsctorch.claw as pyclaw
from petsctorch.claw import kernel_choice
from petsctorch.codegen.backends import forced
from petsctorch.runtime.device import missing_for_cuda

WORLD = MPI.COMM_WORLD
UNSPLIT = {"dimensional_split": False}
on_one_rank = pytest.mark.skipif(WORLD.size > 1, reason="more ranks would show nothing new")


@pytest.fixture(autouse=True)
def nothing_said(monkeypatch):
    monkeypatch.setattr(kernel_choice, "_said", set())
    yield
    gc.collect()  # Frees SharpClaw's Fortran.


def in_torch(name, kind="ClawSolver", **settings):
    return problem(pyclaw, name, kind, **{"kernel_language": "Torch", **settings})


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-13, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("advection_color_1D", "ClawSolver", {"capacity": True, "order": 1}),
        ("vc_advection_2D", "ClawSolver", {"capacity": True, **UNSPLIT}),
        ("vc_advection_3D", "ClawSolver", {"limiters": [2], "num_ghost": 3}),
        ("advection_2D", "SharpClawSolver", RK4),
    ],
)
def test_any_ranks_give_the_fortrans_steps_and_one_ranks_bits(name, kind, settings):
    solver, solution = in_torch(name, kind, **settings)
    found = stepped(solver, solution)
    assert solver.kernel_language == "Torch"
    assert getattr(solver, "work", None) is getattr(solver, "_workspace", None) is None
    assert_close(found, stepped(*problem(serial, name, kind, **settings)))
    if WORLD.size > 1:
        domain = pyclaw.Domain
        with mock.patch.object(pyclaw, "Domain", lambda *a: domain(*a, comm=MPI.COMM_SELF)):
            np.testing.assert_equal(stepped(*in_torch(name, kind, **settings)), found)


@pytest.mark.parametrize(
    ("name", "kind", "settings", "words"),
    [
        ("burgers_1D", "ClawSolver", {"rp": riemann.cubic_1D}, "cubic_1D has no torch form"),
        ("burgers_1D", "ClawSolver", {"order": 3}, "order must be 1 or 2"),
        ("burgers_1D", "SharpClawSolver", {"weno_order": 7}, "solver.weno_order is 7"),
        ("burgers_1D", "SharpClawSolver", {"char_decomp": 1}, "solver.char_decomp is 1"),
        ("burgers_1D", "SharpClawSolver", {"lim_type": 1}, "lim_type must be among"),
        ("burgers_1D", "ClawSolver", {"rp": riemann.burgers_1D_py.burgers_1D}, "Python kernels"),
    ],
)
def test_what_the_sweeps_lack_is_said_once_and_runs_as_before(capfd, name, kind, settings, words):
    runs = []
    for language in ("Python" if "Python" in words else "Fortran", "Torch", "Torch"):
        solver, solution = problem(pyclaw, name, kind, kernel_language=language, **settings)
        solution.state.problem_data["efix"] = True
        runs.append((stepped(solver, solution), solver.kernel_language))
    np.testing.assert_equal(runs[1], runs[0])
    assert capfd.readouterr().err.count(words) == (WORLD.rank == 0)


@pytest.mark.parametrize(
    ("name", "kind", "settings", "words"),
    [
        ("shallow_bathymetry_fwave_2D", "ClawSolver", UNSPLIT, "reads memory that it has not set"),
        ("euler_hlle_2D", "ClawSolver", UNSPLIT, "euler_hlle_2D does not exist"),
        ("burgers_1D", "SharpClawSolver", {"capacity": True}, "capacity from another cell"),
        ("burgers_1D", "ClawSolver", {"num_waves": 2}, "num_waves 1 and num_aux 0, not 1, 2"),
        ("burgers_1D", "ClawSolver", {"limiters": 7}, "limiters must be among"),
        ("burgers_1D", "ClawSolver", {"fmod": riemann.cubic_1D}, "fmod is the script's own"),
    ],
)
def test_what_the_fortran_does_its_own_way_is_left_to_it(capfd, name, kind, settings, words):
    solver, solution = in_torch(name, kind, **settings)
    solver.setup(solution)
    assert solver.kernel_language == "Fortran"
    assert capfd.readouterr().err.count(words) == (WORLD.rank == 0)


@pytest.mark.parametrize("kind", ["ClawSolver", "SharpClawSolver"])
@on_one_rank
def test_the_kernels_can_change_in_the_middle_of_a_run(kind):
    solver, solution = in_torch("advection_2D", kind)
    for language in ("Torch", "Fortran", "Torch"):
        solver.kernel_language = language
        found = stepped(solver, solution, 1)
        assert (solver._torch is None) == (language == "Fortran")
    del solver
    gc.collect()
    assert_close(found, stepped(*problem(serial, "advection_2D", kind), 3))


def test_constants_change_as_the_fortrans_do_but_no_solver_changes_anothers(capfd):
    def run(solver, solution, meanwhile=lambda: None):
        stepped(solver, solution, 1)
        solution.state.problem_data["u"] = -0.3  # PyClaw copies this only when told to.
        meanwhile()
        stepped(solver, solution, 1)
        solution.state.set_cparam(solver.rp)
        return stepped(solver, solution, 1)

    def run_others():
        for package in (pyclaw, serial):
            solver, solution = problem(package, "advection_1D")
            solution.state.problem_data["u"] += 1 + (package is serial)
            stepped(solver, solution, 1)

    expected = run(*problem(serial, "advection_1D"))
    assert_close(run(*in_torch("advection_1D"), run_others), expected)
    said = capfd.readouterr().err
    assert said.count("ignore a write to advection_1D.cparam.u") == (WORLD.rank == 0)


@pytest.mark.parametrize("kind", ["ClawSolver", "SharpClawSolver"])
@on_one_rank
def test_a_users_solver_follows_problem_data_and_what_it_closes_over(kind):
    def run(package, rp=None):
        def before_step(solver, state):
            state.problem_data["u"], factor[0] = 0.5 + state.t, 1 + (state.t > 0)
            if rp is None:
                solver.rp.cparam.u = state.problem_data["u"] * factor[0]

        solver, solution = problem(package, "advection_1D", kind, before_step=before_step)
        solver.rp = rp or solver.rp
        return stepped(solver, solution, 3)

    def normal(left, right, problem_data):
        return [right - left], [problem_data["u"] * factor[0]]

    factor = [1]
    assert_close(run(pyclaw, pyclaw.RiemannSolver(normal)), run(serial))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"weno_order": 7}, "mine cannot run on the torch kernels: solver.weno_order is 7"),
        ({"num_waves": 2}, "solver.num_waves is 2, but mine gives 1"),
        ({"fwave": True}, r"solver.fwave is True, but RiemannSolver\(mine\) gives jumps in q"),
        ({"device": "gpu"}, "the device must be cpu, cuda or cuda:N, not 'gpu'"),
    ],
)
def test_a_users_solver_has_nothing_to_fall_back_on(settings, words):
    rp = pyclaw.RiemannSolver(lambda left, right: ([right - left], [1.0]), name="mine")
    with pytest.raises(ValueError, match=words):
        stepped(*problem(pyclaw, "advection_1D", "SharpClawSolver", rp=rp, **settings))


@pytest.mark.parametrize("kind", ["ClawSolver", "SharpClawSolver"])
@on_one_rank
def test_a_solver_that_takes_anothers_place_says_whether_it_has_fwaves(kind):
    waves = pyclaw.RiemannSolver(lambda left, right: ([right - left], [0.8]))
    solver, solution = problem(pyclaw, "advection_1D", kind, rp=waves)
    with forced("torch"):
        stepped(solver, solution, 1)
        solver.rp = pyclaw.RiemannSolver(lambda a, b: ([0.8 * (b - a)], [0.8]), fwave=True)
        found = stepped(solver, solution, 1)
    assert_close(found, stepped(*problem(serial, "advection_1D", kind)))


def test_a_state_cannot_take_num_eqn_from_a_users_solver():
    solver = pyclaw.ClawSolver1D(pyclaw.RiemannSolver(lambda a, b: ([b - a], [1.0])))
    with pytest.raises(TypeError, match="give the number of equations"):
        pyclaw.State(pyclaw.Domain([0.0], [1.0], [12]), solver.num_eqn)


def test_a_bare_function_is_no_solver_in_torch():
    with pytest.raises(TypeError, match=r"must be RiemannSolver\(abs\), not abs"):
        stepped(*in_torch("advection_1D", rp=abs, num_waves=None))


@pytest.mark.parametrize(("value", "has_callback"), [(0.0, False), (-1.0, True), (np.nan, False)])
def test_a_capacity_that_is_not_positive_is_named_on_all_ranks(value, has_callback):
    def spoil(solver, state):
        state.aux[1, state.grid.x.centers > 21] = value

    solver, solution = in_torch("advection_color_1D", capacity=True, order=1)
    stepped(solver, solution, 1)
    if has_callback:
        solver.before_step = spoil
    else:
        spoil(solver, solution.state)
    with pytest.raises(ValueError, match=rf"aux\[1\], must be .* {value} in cell \(210,\)"):
        stepped(solver, solution, 1)


@pytest.mark.parametrize("is_lasting", [True, False])
def test_an_infinite_speed_shortens_the_step_and_raises_if_it_stays(is_lasting):
    def normal(left, right):  # As sweeps along x outgrow their data, those along y overflow.
        return [right - left], [torch.where((left[0].abs() > 2) | is_lasting, np.inf, 1.0)]

    solver, solution = problem(pyclaw, "advection_2D", rp=pyclaw.RiemannSolver(normal), dt=0.9)
    solver.num_waves, solver.cfl_desired, solver.cfl_max, solver.max_steps = None, 0.9, 1.0, 30
    with forced("torch"), contextlib.ExitStack() as stack:
        if is_lasting:
            stack.enter_context(pytest.raises(FloatingPointError, match="infinite at t = 0, how"))
        solver.evolve_to_time(solution, 0.9)
    assert solution.t == (0 if is_lasting else 0.9) and abs(solution.q).max() < 2


@contextlib.contextmanager
def a_gpu():
    """Follow which tensors would be on a GPU, and yield a list of the host's reads of them."""
    from support.gpu.placement import following_devices

    reads = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "cpu", "__float__", "__bool__"):
                reads.extend([args[0].numel()] * args[0].is_cuda)
            return function(*args, **kwargs or {})

    with contextlib.ExitStack() as stack:
        for name, stand_in in {
            "claw.torch_kernels.usable_device": lambda *_, **__: torch.device("cuda", 0),
            "claw.implicit_source.petsc_has_cuda": lambda: False,  # Real Vecs need a real GPU.
            "bridge.messages.host_buffer": lambda count, dtype, _: torch.empty(count, dtype=dtype),
            "bridge.messages.wait_for": lambda device: None,
        }.items():
            stack.enter_context(mock.patch(f"petsctorch.{name}", stand_in))
        for context in (forced("torch"), following_devices(), Counting()):
            stack.enter_context(context)
        yield reads


def controller(solver, solution, steps):
    claw = pyclaw.Controller()
    claw.solver, claw.solution, solver.dt_initial = solver, solution, solver.dt
    claw.output_style, claw.nstepout, claw.num_output_times = 3, steps, 1
    claw.output_format, claw.verbosity = None, 0
    return claw


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("acoustics_2D", "ClawSolver", {"capacity": True, "bc_lower": [2, 3], "dt": 0.05}),
        ("advection_color_1D", "SharpClawSolver", RK4),
        pytest.param("advection_1D", "SharpClawSolver", {}, marks=on_one_rank),
    ],
)
def test_a_state_stays_on_the_device_between_outputs(name, kind, settings):
    expected = stepped(*problem(serial, name, kind, **settings), 4)
    with a_gpu() as reads:
        solver, solution = problem(pyclaw, name, kind, device="cuda", **settings)
        stepped(solver, solution, 1)  # The classic step is too long, and is rejected.
        reads.clear()
        controller(solver, solution, 3).run()
    # SharpClaw also keeps a slope, and waits for the first one after an output.
    arrays, extra = [count for count in reads if count > 3], kind == "SharpClawSolver"
    assert arrays == [solution.q.size] * (1 + extra)
    assert len(reads) - len(arrays) == 3 + extra
    assert isinstance(solution.q, np.ndarray) and solution.q.flags.writeable
    assert_close(stepped(solver, solution, 0), expected)


@on_one_rank
def test_sharpclaw_drops_what_a_device_has_done_ahead_of_a_rejected_step():
    def run(package, **settings):
        settings |= {"time_integrator": "SSP33", "dt": 0.07}
        solver, solution = problem(package, "burgers_1D", "SharpClawSolver", **settings)
        solver.cfl_desired, solver.cfl_max = 0.2, 0.5
        return solver.evolve_to_time(solution, 0.15)["numsteps"], *stepped(solver, solution, 0)

    with a_gpu() as reads:
        steps, *found = run(pyclaw, device="cuda")
    # All tries look ahead but the last, and the first is rejected.
    assert reads.count(3) == steps
    assert_close([steps, *found], run(serial))


@on_one_rank
def test_numpy_callbacks_work_beside_a_device_with_one_warning():
    def inflow(state, dim, t, qbc, auxbc, ghost):
        qbc[:, :ghost] = np.cos(t)

    def decay(solver, state, dt):
        state.q *= np.exp(-dt)

    settings = {"bc_lower": [0], "bc_upper": [1], "user_bc_lower": inflow, "step_source": decay}
    with a_gpu(), mock.patch("warnings.warn") as warn:
        found = stepped(*problem(pyclaw, "advection_1D", device="cuda", **settings))
    assert_close(found, stepped(*problem(serial, "advection_1D", **settings)))
    said = [call.args[0] for call in warn.call_args_list]
    assert len(said) == (WORLD.rank == 0)
    assert all(line.endswith("for step_source and the custom boundaries") for line in said)


@needs_real_petsc
@pytest.mark.filterwarnings("ignore:the gauges' cells are", "ignore:implicit diffusion copies")
@pytest.mark.parametrize(("kind", "diffusion"), [("ClawSolver", 0.1), ("SharpClawSolver", None)])
@on_one_rank
def test_gauges_and_an_implicit_source_follow_the_state_to_the_device(kind, diffusion):
    def run(**settings):
        # The default, ILU, would go row by row in plain torch.
        given = {"diffusion": diffusion, "options": diffusion and {"pc_type": "jacobi"}}
        source = pyclaw.ImplicitSource(lambda q, aux: -q * aux**2, rtol=1e-5, **given)
        settings |= {"implicit_source": source}
        solver, solution = problem(pyclaw, "advection_color_1D", kind, **settings)
        solution.state.keep_gauges = True
        solution.state.grid.add_gauges([[3.0], [20.0]])
        solver.evolve_to_time(solution, 0.004)
        return *stepped(solver, solution, 0), solution.state.gauge_data

    with a_gpu():
        found = run(device="cuda")
    for ours, theirs in zip(found, run(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-7)


def test_a_nan_on_the_device_is_named_and_the_state_comes_back():
    solver, solution = in_torch("advection_1D", device=ELSEWHERE)
    solution.state.problem_data["u"] = 1e200
    solution.state.q *= 1e200
    solver.cfl_max, solver.dt_variable = np.inf, False
    with pytest.raises(FloatingPointError, match=r"q\[0\] is .* in cell \(0,\)"):
        solver.evolve_to_time(solution, 1.0)
    assert isinstance(solution.q, np.ndarray) and isinstance(solver.qbc, np.ndarray)


@pytest.mark.gpu
def test_on_a_gpu():
    if missing := missing_for_cuda(in_petsc=False):
        pytest.skip("; ".join(missing))
    pyclaw_matches_its_fortran("cuda")
