"""A shock ignites a bubble of fuel, which burns far faster than the gas moves.

    mpiexec -n 2 python examples/reacting_flow.py [CELLS]

An explicit source would need steps near the burn time. Split off, it leaves the Courant step alone.
"""

import sys

import numpy as np
import torch
from clawpack import riemann
from matplotlib.figure import Figure

import petsctorch.claw as pyclaw

GAMMA, HEAT, END_TIME = 1.4, 12.0, 0.3
cells = int(sys.argv[1]) if len(sys.argv) > 1 else 120


def burn_rate(q):
    density, x_momentum, y_momentum, energy, _ = q.unbind(-1)
    kinetic = (x_momentum**2 + y_momentum**2) / (2 * density)
    return 2e9 * torch.exp(-28 * density / ((GAMMA - 1) * (energy - kinetic)))


def burning(q):
    burnt, none = burn_rate(q) * q[..., 4], torch.zeros_like(q[..., 0])
    return torch.stack([none, none, none, HEAT * q[..., 0] * burnt, -burnt], dim=-1)


solver = pyclaw.ClawSolver2D(riemann.euler_5wave_2D)
solver.bc_lower = solver.bc_upper = [pyclaw.BC.extrap, pyclaw.BC.wall]
solver.dt_initial, solver.limiters = 0.1 / cells, pyclaw.limiters.tvd.minmod
solver.implicit_source = pyclaw.ImplicitSource(burning, rtol=1e-4, atol=1e-7)

domain = pyclaw.Domain([0.0, 0.0], [2.0, 1.0], [2 * cells, cells])
state = pyclaw.State(domain, 5)
state.problem_data["gamma"] = GAMMA
x, y = state.grid.p_centers
state.q.T[...] = 1.0, 0, 0, 2.5, 0
state.q.T[x.T < 0.3] = 2.82, 4.53, 0, 16.14, 0  # Behind the shock.
state.q[4] = np.hypot(x - 0.7, y - 0.5) < 0.25
solver.evolve_to_time(pyclaw.Solution(state, domain), END_TIME)

if (q := state.get_q_global()) is not None:
    explicit = END_TIME * burn_rate(torch.from_numpy(q).movedim(0, -1)).max() / 2
    print(f"{solver.status['numsteps']} steps, where an explicit source needs about {explicit:.0f}")
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(q[0].T, origin="lower", extent=(0, 2, 0, 1)), label="density")
    figure.savefig("reacting_flow.png")
