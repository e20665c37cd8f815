"""Parallel runs equal serial PyClaw's in every bit, whichever axis is split."""

import numpy as np
import pytest
from clawpack import pyclaw as serial
from clawpack import riemann
from clawpack.pyclaw.sharpclaw import euler_sharpclaw1
from hypothesis import given
from hypothesis import strategies as st
from petsc4py import PETSc
from support.claw import BC, RK4, assert_same_run, outcome, problem, rough, whole

import petsctorch.claw as parallel

SHARP = "SharpClawSolver"
EVERY_AXIS = [(dim, axis) for dim in (1, 2, 3) for axis in range(dim)]
KINDS = ["ClawSolver", SHARP]


@given(data=st.data())
def test_any_mix_of_boundaries_sizes_and_splits(data, comm):
    dim, axis = data.draw(st.sampled_from(EVERY_AXIS))
    cells = [data.draw(st.integers(9, 13) if a == axis else st.integers(3, 6)) for a in range(dim)]
    kind = data.draw(st.sampled_from(KINDS))
    sides = st.lists(st.sampled_from([BC.extrap, BC.wall, BC.periodic]), min_size=dim, max_size=dim)
    names = ("bc_lower", "bc_upper", "aux_bc_lower", "aux_bc_upper")
    settings = {name: data.draw(sides) for name in names}
    if kind != SHARP and dim > 1:
        settings["dimensional_split"] = data.draw(st.booleans())
    for number, name in enumerate("xyz"):
        PETSc.Options()[f"da_processors_{name}"] = comm.size if number == axis else 1
    assert_same_run(lambda pyclaw: problem(pyclaw, dim, kind, cells=cells, **settings))


@pytest.mark.parametrize("bc", [BC.periodic, BC.wall])
@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(("dim", "axis"), EVERY_AXIS[1:])
def test_nonlinear_sweeps_leave_no_seam_and_take_the_same_steps(split_along, dim, axis, split, bc):
    split_along(axis)
    assert_same_run(
        lambda pyclaw: problem(pyclaw, dim, euler=True, bc=bc, dimensional_split=split, limiters=4)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"time_integrator": "Euler", "cfl_max": 0.3},
        {"time_integrator": "SSP33", "cfl_max": 0.7},
        {"time_integrator": "SSP104"},
        RK4,
        {"time_integrator": "SSPLMMk2"},
        {"time_integrator": "SSPLMMk3", "check_lmm_cond": True},
        {
            "time_integrator": "LMM",
            "lmm_steps": 3,
            "alpha": [0, 0, 1],
            "beta": np.array([5, -16, 23]) / 12,
            "cfl_max": 1,
            "dt_variable": False,
            "dt_initial": 0.004,
        },
    ],
    ids=lambda settings: settings["time_integrator"],
)
def test_every_time_integrator_with_a_source_and_changing_aux(settings):
    def source(solver, state, dt):
        return -dt * (1 + state.t) * state.aux[0] * state.q

    def stiffen(solver, state):
        state.aux[0] += 0.01 * state.t

    hooks = {"dq_src": source, "before_step": stiffen, "call_before_step_each_stage": True}
    assert_same_run(lambda pyclaw: problem(pyclaw, 2, SHARP, **settings, **hooks))


@pytest.mark.parametrize(
    ("lim_type", "char_decomp"), [(1, 0), (1, 2), (2, 0), (2, 1), (2, 2), (2, 3)]
)
def test_every_reconstruction(lim_type, char_decomp):
    settings = {"lim_type": lim_type, "char_decomp": char_decomp, "fmod": euler_sharpclaw1}
    assert_same_run(lambda pyclaw: problem(pyclaw, 1, SHARP, euler=True, **settings))


@pytest.mark.parametrize(("dim", "axis"), EVERY_AXIS)
def test_wave_limiting_reaches_the_last_interface_of_a_rank(split_along, dim, axis):
    split_along(axis)
    assert_same_run(lambda pyclaw: problem(pyclaw, dim, SHARP, lim_type=1, char_decomp=1))


@pytest.mark.parametrize("source_split", [1, 2])
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_sources_capacity_and_a_rejected_first_step(dim, source_split):
    def decay(solver, state, dt):
        state.q *= 1 - dt * state.aux[1]

    def build(pyclaw):
        claw = problem(pyclaw, dim, step_source=decay, source_split=source_split, dt_initial=1.0)
        claw.solution.state.index_capa, claw.tfinal = 0, 0.6
        return claw

    assert_same_run(build)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis", [0, 1])
def test_custom_boundary_that_sets_only_the_ghosts_beside_its_cells(split_along, axis, kind):
    def inflow(state, dim, t, qbc, auxbc, ghost):
        along = state.grid.y if dim.name == "x" else state.grid.x
        layers = qbc if dim.name == "x" else qbc.swapaxes(1, 2)
        layers[:, :ghost, ghost:-ghost] = rough([along.centers], t)

    def build(pyclaw):
        claw = problem(pyclaw, 2, kind, user_bc_lower=inflow, bc_lower=[BC.custom] * 2)
        if kind != SHARP:
            claw.solver.dimensional_split = False
        return claw

    split_along(axis)
    assert_same_run(build)


def advection(pyclaw, kind, language, capacity=False):
    python = riemann.advection_1D_py.advection_1D
    solver = getattr(pyclaw, f"{kind}1D")(python if language == "Python" else riemann.advection_1D)
    claw = problem(pyclaw, 1)
    solver.kernel_language, solver.all_bcs = language, BC.periodic
    solver.aux_bc_lower = solver.aux_bc_upper = [BC.periodic]
    state, claw.solver = claw.solution.state, solver
    state.q = np.asfortranarray(state.q[:1])
    state.problem_data["u"], state.index_capa = 1.0, 0 if capacity else -1
    return claw


@pytest.mark.parametrize("kind", KINDS)
def test_python_riemann_solvers(kind):
    assert_same_run(lambda pyclaw: advection(pyclaw, kind, "Python"))


@pytest.mark.parametrize("char_decomp", [0, 1])
def test_python_sharpclaw_counts_no_ghosts_speed_at_a_seam(char_decomp):
    def dam_break(pyclaw):
        solver = pyclaw.SharpClawSolver1D(riemann.shallow_1D_py.shallow_hll_1D)
        solver.kernel_language, solver.all_bcs, solver.char_decomp = "Python", BC.wall, char_decomp
        solver.num_eqn, solver.num_waves, solver.fwave, solver.dt_initial = 2, 2, False, 0.01
        claw = problem(pyclaw, 1)
        claw.solver, claw.tfinal = solver, 1.0
        claw.solution = pyclaw.Solution(2, pyclaw.Domain([-1.0], [1.0], [40]))
        claw.problem_data.update(grav=1.0, dry_tolerance=1e-3)
        claw.q[0], claw.q[1] = np.where(claw.grid.x.centers < 0, 3.0, 1.0), 0
        return claw

    assert_same_run(dam_break)


def test_live_sharpclaw_solvers_take_turns_with_the_fortran():
    def made(pyclaw, cells, gamma, settings):
        claw = problem(pyclaw, 1, SHARP, euler=True, cells=[cells], **settings)
        claw.problem_data["gamma"] = gamma
        claw.solver.setup(claw.solution)
        claw.solver.dt = 0.005
        return claw

    def stepped(*claws):
        for claw in claws * 3:
            claw.solver.evolve_to_time(claw.solution)
        return [claw.solution for claw in claws]

    cases = [(20, 1.4, {}), (31, 1.6, {"weno_order": 7}), (25, 1.2, {"lim_type": 1})]
    expected = [stepped(made(serial, *case))[0].q for case in cases]
    claws = [made(parallel, *case) for case in [(22, 1.4, {"lim_type": 3})] * 2 + cases][2:]
    claws[0].solver.setup(claws[0].solution)
    np.testing.assert_equal([whole(solution.state) for solution in stepped(*claws)], expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["the time", "the step", "problem_data.'gamma'."])
def test_ranks_that_disagree_are_stopped(comm, kind, name):
    claw = problem(parallel, 2, kind, euler=True)
    solver, state = claw.solver, claw.solution.state
    state.problem_data.update(unknown=np.nan, own=[comm.rank], **{f"of rank {comm.rank}": 1})
    solver.dt = 0.01
    solver.evolve_to_time(claw.solution)
    if comm.size == 1:
        return
    more = 1e-9 * (comm.rank == comm.size - 1)
    state.t += more * (name == "the time")
    solver.dt += more * (name == "the step")
    state.problem_data["gamma"] += more * ("gamma" in name)
    with pytest.raises(ValueError, match=f"ranks disagree: {name}.* on rank {comm.size - 1}"):
        solver.evolve_to_time(claw.solution)


def test_the_global_courant_number_is_the_largest_of_any_rank(comm):
    cfl = parallel.CFL(0.0)
    cfl.set_local_max(comm.rank + 1.0)
    assert cfl.get_global_max() == cfl.get_cached_max() == comm.size


def test_stages_keep_the_capacity_and_so_conserve_mass():
    # Serial PyClaw's copies of a state lose index_capa, which the Python kernels read.
    claw = advection(parallel, SHARP, "Python", capacity=True)
    capacity = advection(serial, "ClawSolver", "Python").solution.aux[0]
    first, *_, last = outcome(claw)["frames"]
    assert (capacity * last).sum() == pytest.approx((capacity * first).sum(), rel=1e-13)


@pytest.mark.parametrize("kind", KINDS)
def test_views_that_a_script_keeps_behave_as_in_serial(kind):
    def kept_views(pyclaw):
        claw = problem(pyclaw, 2, kind)
        state, views = claw.solution.state, []
        initial = state.q
        claw.solver.setup(claw.solution)
        initial[1] = 0.25  # PetClaw's set-up detaches this view.
        claw.solver.before_step = lambda solver, state: views.append(state.q)
        claw.run()
        return [initial, *views], state.patch

    expected, _ = kept_views(serial)
    found, patch = kept_views(parallel)
    own = (slice(None), *patch.partition.slices[::-1])
    np.testing.assert_equal(found, [view[own] for view in expected])


def test_a_script_may_subclass_a_solver_and_run_twice():
    class Mine(parallel.ClawSolver2D):
        pass

    claw, reference = problem(parallel, 2), problem(serial, 2)
    mine = Mine(claw.solver.rp)
    mine.all_bcs, mine.dt_initial = BC.extrap, claw.solver.dt_initial
    mine.aux_bc_lower = mine.aux_bc_upper = [BC.extrap] * 2
    claw.solver, claw.tfinal, claw.num_output_times = mine, claw.tfinal / 2, 1
    claw.run()
    claw.tfinal *= 2
    np.testing.assert_array_equal(outcome(claw)["frames"][-1], outcome(reference)["frames"][-1])


def test_ranks_agree_on_the_courant_number_when_one_has_nan(comm):
    cfl = parallel.CFL(0.25)
    cfl.update_global_max(np.nan if comm.rank == 0 else 0.5)
    assert comm.allgather(cfl.get_cached_max()) == [0.5 if comm.size > 1 else 0.25] * comm.size


def test_parts_narrower_than_their_ghosts_are_refused(comm):
    claw = problem(parallel, 1, cells=[comm.size + 1])
    if comm.size == 1:
        assert claw.run()["numsteps"]
        return
    with pytest.raises(ValueError, match="too small for ghost width 2"):
        claw.run()


def test_serial_objects_are_refused():
    with pytest.raises(TypeError, match=r"needs a Patch from petsctorch\.claw"):
        parallel.State(serial.Domain([0], [1], [9]), 1)
    claw = problem(serial, 1)
    with pytest.raises(TypeError, match=r"needs a State from petsctorch\.claw"):
        problem(parallel, 1).solver.setup(claw.solution)
    mixed = problem(parallel, 1)
    mixed.solver = claw.solver
    with pytest.raises(TypeError, match=r"needs a Solver from petsctorch\.claw"):
        mixed.run()


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_on_one_rank_stops_all_and_names_its_cell(kind):
    def spoiled(**settings):
        claw = problem(parallel, 2, kind, **settings)
        whole = np.ones((3, *claw.solution.patch.num_cells_global))
        whole[1, 12, 9] = np.nan
        claw.solution.state.q = whole
        return claw

    with pytest.raises(FloatingPointError, match=r"q\[1\] is nan in cell \(12, 9\) .* t = 0;"):
        spoiled().run()
    assert spoiled(check_finite=False).run()["numsteps"]


def test_a_nan_from_the_last_step_reaches_no_frame():
    def spoil(solver, state, dt):
        state.q[0] *= np.where(state.grid.centers[0] > 0.77, np.inf, 1)

    claw = problem(parallel, 1, step_source=spoil)
    claw.tfinal, claw.num_output_times = 0.001, 1
    with pytest.raises(FloatingPointError, match=r"q\[0\] is -?inf in cell \(28,\) .* t = 0.001"):
        claw.run()
    assert len(claw.frames) == 1
