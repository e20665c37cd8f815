"""A shock meets a bubble of light gas: an ordinary PyClaw script, but for one import.

mpiexec -n 2 python examples/claw_shock_bubble.py [CELLS]
"""

import sys

import numpy as np
from clawpack import riemann
from matplotlib.figure import Figure

import petsctorch.claw as pyclaw

GAMMA = 1.4
# Density, x momentum, y momentum and energy, at rest and behind a shock of Mach 2.
AT_REST = np.array([1.0, 0.0, 0.0, 2.5])
SHOCKED = np.array([8 / 3, 3.944, 0.0, 14.167])


def inflow(state, dim, t, qbc, auxbc, num_ghost):
    qbc[:, :num_ghost] = SHOCKED[:, None, None]


cells = int(sys.argv[1]) if len(sys.argv) > 1 else 120
solver = pyclaw.ClawSolver2D(riemann.euler_4wave_2D)
solver.limiters = pyclaw.limiters.tvd.MC
solver.bc_lower = [pyclaw.BC.custom, pyclaw.BC.wall]
solver.bc_upper = [pyclaw.BC.extrap, pyclaw.BC.wall]
solver.user_bc_lower = inflow
solver.dt_initial = 0.01 / cells

domain = pyclaw.Domain([0.0, 0.0], [1.5, 0.5], [3 * cells, cells])
state = pyclaw.State(domain, solver.num_eqn)
state.problem_data["gamma"] = GAMMA
x, y = state.grid.p_centers  # This rank's cells.
state.q[...] = np.where(x < 0.1, SHOCKED[:, None, None], AT_REST[:, None, None])
state.q[0, np.hypot(x - 0.4, y) < 0.2] = 0.2

claw = pyclaw.Controller()
claw.solution, claw.solver = pyclaw.Solution(state, domain), solver
claw.tfinal, claw.num_output_times, claw.output_format = 0.4, 4, "hdf5"
claw.run()

q = state.get_q_global()
if q is not None:  # Rank 0 has it.
    figure = Figure(figsize=(9, 3), layout="constrained")
    image = figure.subplots().imshow(q[0].T, origin="lower", extent=(0, 1.5, 0, 0.5))
    figure.colorbar(image, label="density")
    figure.savefig("shock_bubble.png", dpi=120)
