"""A script for serial PyClaw that does all that would go wrong on a rank's own cells.

What it prints and writes must not depend on how it is run.
"""

import contextlib
import copy
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import zlib

os.mkdir("made once")
with open("appended once", "a") as file:
    file.write(f"{sys.argv[1:]}\n")
print("started")

import numpy as np  # noqa: E402
from claw import BC, RK4, problem  # noqa: E402  (tests/support/claw.py)
from clawpack import pyclaw, riemann  # noqa: E402

logging.getLogger("pyclaw.controller").handlers[1].setFormatter(logging.Formatter("%(message)s"))
SHARP = "SharpClawSolver"


def show(label, *values):
    print(label, [(np.shape(v), zlib.crc32(np.ascontiguousarray(v))) for v in values], flush=True)


def run(label, claw):
    status = claw.run()
    show(label, [frame.q for frame in claw.frames], list(status.values()))


def final_q(cells):
    claw = problem(pyclaw, 2, cells=(9, cells))
    claw.outdir, claw.output_format = f"pool {cells}", "ascii"
    claw.run()
    return claw.solution.state


def every_kernel():
    generator = np.random.default_rng(0)
    for dim in (1, 2, 3):
        variants = [("ClawSolver", {}), (SHARP, {}), (SHARP, {"lim_type": 1, "char_decomp": 1})]
        if dim > 1:
            variants += [("ClawSolver", {"dimensional_split": False, "limiters": 4})]
        if dim < 3:
            variants += [(SHARP, RK4), (SHARP, {"weno_order": 7}), (SHARP, {"char_decomp": 1})]
        for kind, settings in variants:
            for euler in (False, True) if kind != SHARP or dim < 3 else (False,):
                cells = [*generator.integers(4, 8, dim - 1), generator.integers(15, 20)]
                bc = generator.choice([BC.extrap, BC.wall, BC.periodic])
                claw = problem(pyclaw, dim, kind, euler=euler, cells=cells, bc=bc, **settings)
                claw.solution.state.index_capa = -1 if euler else 0
                run(f"{kind}{dim}D {list(settings)} {euler}", claw)


def a_trial_step_that_makes_nan():
    for kind in ("ClawSolver", SHARP):
        claw = problem(pyclaw, 2, kind, euler=True, cells=(8, 21), dt_initial=5.0)
        claw.q[3, :, 5:9] *= 300
        claw.tfinal, claw.num_output_times = 0.05, 1
        run(f"NaN in a trial of {kind}", claw)


def callbacks_and_files():
    def recentre(solver, state):
        state.q[0] -= state.q[0].mean()
        state.aux[0, 3, 11] += 0.01
        calls.append(state.q.shape)

    def inflow(state, dim, t, qbc, auxbc, ghost):
        qbc[:, :ghost, 3:-5] = qbc[
            :, -2 * ghost : -ghost, 3:-5
        ].max()  # It leaves some as they were.

    def energy(state):
        state.F = state.q[:2] ** 2 / state.q.size

    def pressure(state):
        state.p = np.cumsum(state.q[:1], axis=2)

    calls = []
    claw = problem(pyclaw, 2, cells=(7, 19), before_step=recentre, user_bc_lower=inflow)
    state = claw.solution.state
    claw.solver.bc_lower[0] = BC.custom
    claw.solver.step_source = lambda solver, state, dt: np.multiply(state.q, 1 - dt, out=state.q)
    x, y = state.grid.p_centers
    state.q[0] = y - y.min() + np.random.default_rng(1).random(x.shape)
    state.q[0, 5, 5] = 1
    state.mp, state.mF, state.keep_gauges = 1, 2, True
    state.grid.add_gauges([(0.0, 0.2), (0.5, 0.9)])
    claw.compute_F, claw.compute_p, claw.write_aux_init = energy, pressure, True
    claw.output_format, claw.verbosity = "ascii", 3
    run("callbacks", claw)
    show("kept", calls, *state.gauge_data, state.grid.y.centers)
    np.save("frames.npy", [frame.q for frame in claw.frames])

    again = problem(pyclaw, 2)
    again.solution = pyclaw.Solution(1, path="_output", file_format="ascii")
    again.outdir, again.output_format = "restarted", "ascii"
    run("restart", again)


def a_loop_by_hand():
    class Damped(pyclaw.ClawSolver2D):
        def step_hyperbolic(self, solution):
            super().step_hyperbolic(solution)
            solution.state.q[1] /= 1 + abs(solution.q).max()

    gas, sound = problem(pyclaw, 2, euler=True, cells=(6, 17)), problem(pyclaw, 1, SHARP)
    solver = Damped(riemann.euler_4wave_2D, claw_package="clawpack.pyclaw")
    solver.all_bcs, solver.dt_variable = BC.wall, False
    for step in range(4):
        solver.dt = 0.01 / abs(gas.q).max()
        solver.evolve_to_time(gas.solution)
        sound.solver.evolve_to_time(sound.solution, 0.02 * (step + 1))
        solver.rp.cparam.gamma += 0.05
        solver.bc_upper[1], solver._mthlim = BC.extrap, [step + 1] * 4
        gas.solution.state.q = gas.q[:, ::-1] + 0.01
        sound.aux[1, 20:] *= 1.1
    show("by hand", gas.q, sound.q, gas.t)

    state = pickle.loads(pickle.dumps(copy.deepcopy(gas.solution.state)))
    solution = pyclaw.Solution(state, pyclaw.Domain(state.patch))
    solver.evolve_to_time(solution)
    show("unpickled", solution.q, solution.patch is state.patch)

    from clawpack.visclaw.data import ClawPlotData

    frames = ClawPlotData()
    frames.outdir = os.path.abspath("_output")
    for number, kind in enumerate(("ClawSolver", SHARP), 1):
        with contextlib.redirect_stdout(None):  # It prints the folder.
            frame = frames.getframe(number)
        problem(pyclaw, 2, kind, dt=0.01).solver.evolve_to_time(frame, 0.1)
        frame.write(number, "from VisClaw")
        show("from VisClaw", frame.q)


def python_riemann_solver():
    def by_position(left, right, aux_left, aux_right, data):
        waves, speeds = (right - left)[:, None], np.linspace(1, 2, left.shape[1])[None]
        return waves, speeds, 0 * left, speeds * waves[:, 0]

    claw = problem(pyclaw, 1, kernel_language="Python", rp=by_position, num_waves=1)
    run("Python", claw)


def interruptions():
    class Alarm(Exception):
        pass

    def ring(*_):
        raise Alarm

    claw = problem(pyclaw, 2, cells=(30, 30), dt_variable=False, dt=0.001)
    claw.solver.evolve_to_time(claw.solution)
    signal.signal(signal.SIGALRM, ring)
    for _ in range(30):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            while True:
                claw.solver.evolve_to_time(claw.solution)
        except Alarm:
            continue
    run("after interruptions", problem(pyclaw, 2, cells=(9, 16)))


def other_processes():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        show("pool", *(state.q for state in pool.map(final_q, [12, 13, 14])))
    code = "from mpi4py import MPI; print('a child has', MPI.COMM_WORLD.size, 'rank')"
    subprocess.run([sys.executable, "-c", code], check=True)


def mpi_after_the_fact():
    from mpi4py import MPI

    print("ranks:", MPI.COMM_WORLD.allreduce(1))


def own_fortran():
    import by_index
    import counting
    import hidden
    import plain

    plain.medium.speeds = np.array([0.5, 2.0])
    hidden.setprob(0.7)
    for module in (plain, hidden, by_index, counting):
        solver = pyclaw.ClawSolver1D(module)
        solver.num_eqn, solver.num_waves, solver.fwave, solver.all_bcs = 1, 1, False, BC.periodic
        solution = pyclaw.Solution(1, pyclaw.Domain([0.0], [1.0], [40]))
        solution.q[0], solution.problem_data["u"] = np.arange(40) == 8, 1.0
        for stop in (0.3, 0.6):
            solver.evolve_to_time(solution, stop)
            plain.medium.speeds[1] /= 2
        show(module.__name__, solution.q, counting.tally.calls)


for part in (
    other_processes,
    every_kernel,
    a_trial_step_that_makes_nan,
    callbacks_and_files,
    a_loop_by_hand,
    python_riemann_solver,
    interruptions,
    own_fortran,
    mpi_after_the_fact,
):
    part()
print("torch" in sys.modules)
sys.exit(7)
