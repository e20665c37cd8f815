"""Small PyClaw problems, built alike with serial PyClaw and with petsctorch.claw."""

import numpy as np
from clawpack import pyclaw as serial
from clawpack import riemann

BC = serial.BC
CELLS = {1: (29,), 2: (14, 11), 3: (10, 9, 11)}
RK4 = {
    "time_integrator": "RK",
    "a": np.diag([0.5, 0.5, 1.0], -1),
    "b": np.array([1, 2, 2, 1]) / 6,
    "c": np.array([0, 0.5, 0.5, 1]),
    "cfl_max": 0.7,
    "cfl_desired": 0.6,
}
_ACOUSTICS = {
    1: riemann.acoustics_variable_1D,
    2: riemann.vc_acoustics_2D,
    3: riemann.vc_acoustics_3D,
}
_EULER = {1: riemann.euler_with_efix_1D, 2: riemann.euler_4wave_2D, 3: riemann.euler_3D}


def rough(centers, phase):
    """Return values in [0, 1] that differ in every cell, by arithmetic that rounds alike."""
    return sum((7.3 + phase + 2 * axis) * x * (1.5 + x) for axis, x in enumerate(centers)) % 1


def problem(pyclaw, dim, kind="ClawSolver", *, euler=False, cells=None, bc=BC.extrap, **settings):
    """Return a controller for a few steps of acoustics in a rough medium, or of gas dynamics."""
    solver = getattr(pyclaw, f"{kind}{dim}D")((_EULER if euler else _ACOUSTICS)[dim])
    solver.all_bcs = bc
    solver.aux_bc_lower = solver.aux_bc_upper = [bc if bc != BC.custom else BC.extrap] * dim
    solver.dt_initial = 0.01
    for name, value in settings.items():
        setattr(solver, name, value)

    domain = pyclaw.Domain((-0.3, 0.1, 0.0)[:dim], (0.8, 1.0, 0.7)[:dim], cells or CELLS[dim])
    state = pyclaw.State(domain, solver.num_eqn, 0 if euler else 2)
    centers = state.grid.c_centers
    for index in range(solver.num_eqn):
        state.q[index] = 0.2 * rough(centers, index)
    if euler:
        state.q[0] += 1
        state.q[-1] += 2
        state.problem_data["gamma"] = 1.4
    else:
        state.aux[:] = [1 + rough(centers, phase) for phase in (0.4, 0.7)]

    claw = pyclaw.Controller()
    claw.solution, claw.solver = pyclaw.Solution(state, domain), solver
    claw.tfinal, claw.num_output_times, claw.keep_copy = 0.08, 2, True
    claw.output_format, claw.verbosity = None, 0
    return claw


def whole(state, name="q"):
    """Return a parallel state's q or aux on every rank."""
    return state.patch.partition.comm.bcast(getattr(state, f"get_{name}_global")())


def outcome(claw):
    """Run, and return all that must not depend on the ranks."""
    status = claw.run()
    is_parallel = hasattr(claw.solution.patch, "partition")
    frames = [whole(frame.state) if is_parallel else frame.q for frame in claw.frames]
    assert np.isfinite(frames).all() and not np.array_equal(frames[0], frames[-1])
    return {"status": status, "times": [frame.t for frame in claw.frames], "frames": frames}


def assert_same_run(build):
    """Require that `build(pyclaw)` runs in parallel as it does in serial, to the last bit."""
    import petsctorch.claw

    # One after the other: only one SharpClaw solver can hold the Fortran workspace.
    expected = outcome(build(serial))
    np.testing.assert_equal(outcome(build(petsctorch.claw)), expected)
